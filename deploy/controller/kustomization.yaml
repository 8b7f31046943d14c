apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crd.yaml
  - reports.yaml
  - admission.yaml
  - rbac.yaml
  - deployment.yaml
  - budget.yaml
components:
  - ../image
