# The controller reads this as it starts. Its role and its admission policy must have each kind too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: wakeproxy-kinds
  namespace: kube-system
data:
  kinds.yaml: |
    {{- include "wakeproxy.kinds" . | nindent 4 }}
