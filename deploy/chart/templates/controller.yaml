apiVersion: apps/v1
kind: Deployment
metadata:
  name: wakeproxy-controller
  namespace: kube-system
  labels: {app.kubernetes.io/name: wakeproxy-controller}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: wakeproxy-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: wakeproxy-controller}
      annotations: {checksum/config: {{ include (print .Template.BasePath "/controller-config.yaml") . | sha256sum | trunc 16 | quote }}}
    spec:
      {{- include "wakeproxy.placement" (list . .Values.controller) | nindent 6 }}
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
          image: {{ include "wakeproxy.image" . }}
          args:
            - controller
            {{- include "wakeproxy.limits" . | indent 12 }}
          ports:
            - {name: metrics, containerPort: 10277}
          securityContext:
            {{- include "wakeproxy.unprivileged" . | nindent 12 }}
          resources: {{ toJson .Values.controller.resources }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
