# make manifests generates this file from deploy/chart/templates/controller-budget.yaml.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: wakeproxy-controller
  namespace: kube-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: wakeproxy-controller}
