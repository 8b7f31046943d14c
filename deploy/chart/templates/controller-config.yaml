# The controller reads this as it starts. Its role and its admission policy must have each kind too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: wakeproxy-controller
  namespace: kube-system
data:
  namespace-defaults.yaml: |
    {{- toYaml .Values.namespaceDefaults | nindent 4 }}
  kinds.yaml: |
    {{- include "wakeproxy.kinds" . | nindent 4 }}
