# One queue-doctor for one database. The Secret is yours to make: see docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - history.yaml
  - ../common
