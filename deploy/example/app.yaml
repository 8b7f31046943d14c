# A web server that sleeps after a minute without use, and wakes on the next connection.
apiVersion: v1
kind: Service
metadata:
  name: hello
  annotations:
    wakeproxy.io/idle-after: 1m
spec:
  selector: {app: hello}
  ports:
    - {name: http, port: 80}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  # No replicas here: a tool that applies this file again would wake the workload.
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels: {app: hello}
    spec:
      containers:
        - name: web
          image: nginx:stable-alpine
          readinessProbe:
            httpGet: {path: /, port: 80}
            periodSeconds: 1
