# Converts the documents in /data/in to Markdown. It needs a claim of yours, named jaxmm-data.
# A pod that is lost is replaced by one that carries on from results.jsonl.
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxmm-batch
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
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
          command: [tini, --, jaxmm, batch]
          args:
            - Qwen/Qwen3-VL-8B-Instruct
            - --revision=0c351dd01ed87e9c1b53cbc748cba10e6187ff3b
            - --max-queued-bytes=6GiB
            - /data/in
            - /data/results.jsonl
            - --markdown=/data/markdown
          volumeMounts: [{name: cache, mountPath: /cache}, {name: data, mountPath: /data}]
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: jaxmm-cache}}
        - {name: data, persistentVolumeClaim: {claimName: jaxmm-data}}
