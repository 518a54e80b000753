# The weights and the compiled programs, which the servers and the Jobs share.
# The programs are code, so the volume must show its files as those of uid 1000 or root, and not as
# writable by everyone. Some storage classes need mount options for that.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jaxmm-cache
spec:
  accessModes: [ReadWriteMany]  # name a storageClassName that has this, if the default does not
  resources: {requests: {storage: 100Gi}}
