apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web-admits-friend}
spec:
  podSelector: {matchLabels: {app: web}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: friend}}}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: friend-reaches-web}
spec:
  podSelector: {matchLabels: {app: friend}}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {matchLabels: {app: web}}}]
      ports: [{port: 8080, protocol: TCP}, {port: 8080, protocol: UDP}]
