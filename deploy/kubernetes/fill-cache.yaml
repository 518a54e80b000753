# Downloads, tunes and compiles before a rollout. It needs the image, the arguments and the kind of
# GPU that the servers will have.
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxmm-fill-cache
spec:
  backoffLimit: 1
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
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
          args:
            - Qwen/Qwen3-VL-8B-Instruct
            - --revision=0c351dd01ed87e9c1b53cbc748cba10e6187ff3b
            - --max-queued-bytes=6GiB
            - --exit-when-ready
          volumeMounts: [{name: cache, mountPath: /cache}]
      volumes: [{name: cache, persistentVolumeClaim: {claimName: jaxmm-cache}}]
