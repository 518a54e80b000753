# UNTESTED: this has not been applied to a cluster.
# Two replicas with a GPU and a cache volume each. Put your own build of deploy/Dockerfile in `image`.
# First run: kubectl create secret generic jaxmm --from-literal=api-key=KEY
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jaxmm
spec:
  serviceName: jaxmm
  podManagementPolicy: Parallel
  replicas: 2
  selector:
    matchLabels: {app: jaxmm}
  template:
    metadata:
      labels: {app: jaxmm}
    spec:
      terminationGracePeriodSeconds: 300  # SIGTERM lets running requests finish
      securityContext: {fsGroup: 1000}  # the image's user, who must write to the volume
      containers:
        - name: jaxmm
          image: jaxmm
          args: [Qwen/Qwen3-VL-8B-Instruct, --max-queued-bytes, 6GiB]
          env:
            - name: JAXMM_API_KEY
              valueFrom: {secretKeyRef: {name: jaxmm, key: api-key}}
          ports: [{containerPort: 8000}]
          resources:
            # An estimate: the queue's 6 GiB, and room for compiling, loading and decoders.
            requests: {cpu: "8", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          # A first start downloads, tunes and compiles. A lasting volume spares the later ones.
          volumeMounts: [{name: cache, mountPath: /cache}]
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 10, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 2}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}  # until the service has stopped sending to it
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 50Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxmm
spec:
  selector: {app: jaxmm}
  ports: [{port: 8000}]
