apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: queue-doctor-history
spec:
  # Not ReadWriteOncePod, which would keep the new pod of a rollout from starting.
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
