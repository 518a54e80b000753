# UNTESTED: this has not been applied to a cluster.
# Two replicas with a GPU each. Put your own build of deploy/Dockerfile in `image`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxmm
spec:
  replicas: 2
  selector:
    matchLabels: {app: jaxmm}
  template:
    metadata:
      labels: {app: jaxmm}
    spec:
      terminationGracePeriodSeconds: 300  # SIGTERM lets running requests finish
      containers:
        - name: jaxmm
          image: jaxmm
          args: [Qwen/Qwen3-VL-8B-Instruct]
          ports: [{containerPort: 8000}]
          resources:
            limits: {nvidia.com/gpu: 1}
          # A first start downloads, tunes and compiles. A lasting volume spares the later ones.
          volumeMounts: [{name: cache, mountPath: /cache}]
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}  # until the service has stopped sending to it
      volumes: [{name: cache, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata:
  name: jaxmm
spec:
  selector: {app: jaxmm}
  ports: [{port: 8000}]
