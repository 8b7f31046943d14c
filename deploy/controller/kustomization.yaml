apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - crd.yaml
  - reports.yaml
  - admission.yaml
  - rbac.yaml
  - config.yaml
  - deployment.yaml
  - budget.yaml
# The Lease comes before the controller, which would otherwise race kubectl to create it.
sortOptions:
  order: legacy
  legacySortOptions:
    orderFirst: [Namespace, CustomResourceDefinition, ServiceAccount, Role, ClusterRole, RoleBinding, ClusterRoleBinding, ConfigMap, Lease]
components:
  - ../image
