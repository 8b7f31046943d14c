apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - agent
  - controller
# The Lease comes before the controller, which would otherwise race kubectl to create it.
sortOptions:
  order: legacy
  legacySortOptions:
    orderFirst: [Namespace, CustomResourceDefinition, ServiceAccount, Role, ClusterRole, RoleBinding, ClusterRoleBinding, ConfigMap, Lease]
# No Service works before the agent does, so it needs the API server's real address:
#   kubectl config view --minify -o jsonpath='{.clusters[0].cluster.server}'
configMapGenerator:
  - name: wakeproxy
    namespace: kube-system
    literals:
      - API_SERVER=https://api-server.invalid:6443
      - CLUSTER_CIDR=10.244.0.0/16
