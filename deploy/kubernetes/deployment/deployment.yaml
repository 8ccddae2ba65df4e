apiVersion: apps/v1
kind: Deployment
metadata:
  name: queue-doctor
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      queue-doctor/instance: main
  template:
    metadata:
      labels:
        app.kubernetes.io/name: queue-doctor
        queue-doctor/instance: main
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 5 s for the Service to stop sending requests, and up to 22 s for those in flight.
      terminationGracePeriodSeconds: 30
      # The history's volume attaches to one node, so in a rollout the new pod must start beside the old. They share
      # the file until the old one stops. A first pod, with none to join, may go to any node.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: queue-doctor
                  queue-doctor/instance: main
      securityContext:
        # A new volume belongs to root.
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: queue-doctor
          image: queue-doctor:0.1.0
          # Bad settings stop it, so a bad rollout leaves the old pod serving.
          args: [serve]
          env:
            - name: QUEUE_DOCTOR_LISTEN
              value: 0.0.0.0:8642
            - name: QUEUE_DOCTOR_DATABASE_URL_FILE
              value: /etc/queue-doctor/database-url
            - name: QUEUE_DOCTOR_TOKEN_FILE
              value: /etc/queue-doctor/token
            - name: QUEUE_DOCTOR_HISTORY
              value: /var/lib/queue-doctor/history.db
          ports:
            - name: queue-doctor
              containerPort: 8642
          # Neither probe depends on the database.
          readinessProbe:
            httpGet: {path: /readyz, port: queue-doctor}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: queue-doctor}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 50m, memory: 160Mi}
            limits: {cpu: "1", memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # No subPath: a file mounted with one is never updated.
            - name: queue-doctor
              mountPath: /etc/queue-doctor
              readOnly: true
            - name: queue-doctor-history
              mountPath: /var/lib/queue-doctor
      volumes:
        - name: queue-doctor-history
          persistentVolumeClaim:
            claimName: queue-doctor-history
        - name: queue-doctor
          secret:
            secretName: queue-doctor
