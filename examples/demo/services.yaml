# What make demo serves. A Service and a slice are all that wakeproxy needs.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  clusterIP: 10.96.0.10
  ports:
    - {name: http, port: 80, nodePort: 30080}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels: {kubernetes.io/service-name: web}
addressType: IPv4
ports:
  - {name: http, port: 8080}
endpoints:
  - {addresses: [10.244.1.10], nodeName: node1}
  - {addresses: [10.244.1.11], nodeName: node1}
  - {addresses: [10.244.2.10], nodeName: node2}
  - {addresses: [10.244.2.11], nodeName: node2, conditions: {ready: false}}
---
apiVersion: v1
kind: Service
metadata:
  name: sticky
spec:
  clusterIP: 10.96.0.11
  sessionAffinity: ClientIP
  ports:
    - port: 80
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: sticky-1
  labels: {kubernetes.io/service-name: sticky}
addressType: IPv4
ports:
  - port: 8080
endpoints:
  - {addresses: [10.244.1.20], nodeName: node1}
  - {addresses: [10.244.1.21], nodeName: node1}
  - {addresses: [10.244.2.20], nodeName: node2}
---
# With no endpoints, this one refuses connections.
apiVersion: v1
kind: Service
metadata:
  name: empty
spec:
  clusterIP: 10.96.0.12
  ports:
    - port: 80
---
# This one holds them until it has some.
apiVersion: v1
kind: Service
metadata:
  name: sleepy
  annotations:
    wakeproxy.io/unidle: "true"
spec:
  clusterIP: 10.96.0.13
  ports:
    - {name: tcp, port: 80}
