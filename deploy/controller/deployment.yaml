# make manifests generates this file from deploy/chart/templates/controller.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: wakeproxy-controller
  namespace: kube-system
  labels: {app.kubernetes.io/name: wakeproxy-controller}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: wakeproxy-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: wakeproxy-controller}
      annotations: {checksum/config: "bcff0722393de0f0"}
    spec:
      nodeSelector: {"kubernetes.io/os":"linux"}
      serviceAccountName: wakeproxy-controller
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          # Otherwise the pods that a rollout replaces would count, and both new ones could share a node.
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/name: wakeproxy-controller}
      containers:
        - name: controller
          image: "wakeproxy-image"
          args:
            - controller
          ports:
            - {name: metrics, containerPort: 10277}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
          resources: {"requests":{"cpu":"100m","memory":"224Mi"}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
