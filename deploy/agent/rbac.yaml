# make manifests generates this file from deploy/chart/templates/agent-rbac.yaml.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wakeproxy
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wakeproxy
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wakeproxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wakeproxy}
subjects:
  - {kind: ServiceAccount, name: wakeproxy, namespace: kube-system}
