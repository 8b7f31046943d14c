# make manifests generates this file from deploy/chart/templates/reports.yaml.
# Each agent reports use in a Lease. They have a namespace of their own, because whoever can write
# Leases beside a leader's can seize it.
apiVersion: v1
kind: Namespace
metadata:
  name: wakeproxy-nodes
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: write-reports
  namespace: wakeproxy-nodes
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: read-reports
  namespace: wakeproxy-nodes
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: write-reports
  namespace: wakeproxy-nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: write-reports}
subjects:
  - {kind: ServiceAccount, name: wakeproxy, namespace: kube-system}
  # For an agent that runs in kube-proxy's DaemonSet.
  - {kind: ServiceAccount, name: kube-proxy, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: read-reports
  namespace: wakeproxy-nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: read-reports}
subjects:
  - {kind: ServiceAccount, name: wakeproxy-controller, namespace: kube-system}
