# Appended, so that the application stays the default container of `kubectl logs` and `kubectl exec`.
# Not an init container, which the application would wait for.
# No probes: a failed readiness probe, or a restart, takes the whole pod out of its Services.
- op: add
  path: /spec/template/spec/containers/-
  value:
    name: queue-doctor
    image: queue-doctor:0.1.0
    # With bad settings it stays up, and answers 503 with the reason.
    args: [serve, --stay-up]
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
      # Takes the place of the application's Kubernetes API token.
      - name: queue-doctor-nothing
        mountPath: /var/run/secrets/kubernetes.io/serviceaccount
        readOnly: true
