# Two servers with a GPU each. docs/guides/deploy.md has the commands, and the secret that they need.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxmm
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # so that a rollout needs no spare GPU
  progressDeadlineSeconds: 4500  # longer than a stop and the start-up probe
  selector:
    matchLabels: {app: jaxmm}
  template:
    metadata:
      labels: {app: jaxmm}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 300  # SIGTERM lets running requests finish
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000  # the image's user, who must write to the volume
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: jaxmm
          image: jaxmm:0.1.0  # your own build of deploy/Dockerfile
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            # An estimate: the queue's 6 GiB, and room for compiling, loading and decoders.
            requests: {cpu: "8", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: jaxmm, key: hf-token, optional: true}}
            - name: JAXMM_API_KEY
              valueFrom: {secretKeyRef: {name: jaxmm, key: api-key}}
          args:
            - Qwen/Qwen3-VL-8B-Instruct
            - --revision=0c351dd01ed87e9c1b53cbc748cba10e6187ff3b
            - --max-queued-bytes=6GiB
            - --log-format=json
          ports: [{name: http, containerPort: 8000}]
          # An hour, since a cold start downloads, tunes and compiles before it listens.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}  # until the service has stopped sending to it
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, persistentVolumeClaim: {claimName: jaxmm-cache}}]
---
apiVersion: v1
kind: Service
metadata:
  name: jaxmm
spec:
  selector: {app: jaxmm}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxmm
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: jaxmm}
