# The weights and the compiled programs, which the servers and the Jobs share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jaxmm-cache
spec:
  accessModes: [ReadWriteMany]  # name a storageClassName that has this, if the default does not
  resources: {requests: {storage: 100Gi}}
