# The shape of a microservices demo: gRPC probes, a load generator that never rests, and carts in an emptyDir.
apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      initContainers:
        - name: await-the-catalog
          image: pause:lab
          command: [bash, -c, "until : </dev/tcp/catalog/3550; do sleep 1; done"]
      containers:
        - name: nginx
          image: nginx:stable-alpine
          readinessProbe: {httpGet: {path: /, port: 80}, periodSeconds: 2, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: front}
spec: {selector: {app: front}, ports: [{name: http, port: 80}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: catalog}
spec:
  selector: {matchLabels: {app: catalog}}
  template:
    metadata: {labels: {app: catalog}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: server
          image: echo:lab
          args: ["-grpc=:3550"]
          readinessProbe: {grpc: {port: 3550}, periodSeconds: 1, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: catalog}
spec: {selector: {app: catalog}, ports: [{name: grpc, port: 3550}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: load}
spec:
  selector: {matchLabels: {app: load}}
  template:
    metadata: {labels: {app: load}}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: load, image: "pause:lab", command: [sh, -c, "while sleep 2; do curl -sm 5 front; done"]}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: carts}
spec:
  selector: {matchLabels: {app: carts}}
  template:
    metadata: {labels: {app: carts}}
    spec:
      containers:
        - name: redis
          image: pause:lab
          command: [redis-server, --dir, /data, --protected-mode, "no"]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, timeoutSeconds: 10}
          volumeMounts: [{name: redis-data, mountPath: /data}]
      volumes: [{name: redis-data, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: carts}
spec: {selector: {app: carts}, ports: [{name: tcp-redis, port: 6379}]}
