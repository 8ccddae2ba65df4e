apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        queue-doctor/instance: main
    spec:
      volumes:
        - name: queue-doctor
          secret:
            secretName: queue-doctor
            # Otherwise a missing Secret keeps every container in the pod from starting.
            optional: true
        - name: queue-doctor-nothing
          emptyDir: {}
        # It keeps the history out of the container's memory. A claim could hold the pod up, and a size limit evict it.
        - name: queue-doctor-history
          emptyDir: {}
