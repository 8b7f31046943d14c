# The shape of a Redis chart: the replica stays connected to its master, which it finds through a headless Service.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: master}
spec:
  serviceName: redis-pods
  selector: {matchLabels: {app: master}}
  volumeClaimTemplates:
    - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
  template:
    metadata: {labels: {app: master, chart: redis}}
    spec:
      containers:
        - name: redis
          image: pause:lab
          command: [redis-server, --dir, /data, --protected-mode, "no", --repl-diskless-sync-delay, "0"]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, timeoutSeconds: 10}
          volumeMounts: [{name: data, mountPath: /data}, {name: empty-dir, mountPath: /tmp, subPath: tmp-dir}]
      volumes: [{name: empty-dir, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: master}
spec: {selector: {app: master}, ports: [{name: tcp-redis, port: 6379}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: replica}
spec:
  serviceName: redis-pods
  selector: {matchLabels: {app: replica}}
  volumeClaimTemplates:
    - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
  template:
    metadata: {labels: {app: replica, chart: redis}}
    spec:
      containers:
        - name: redis
          image: pause:lab
          command: [redis-server, --dir, /data, --protected-mode, "no", --replicaof, master-0.redis-pods, "6379"]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, timeoutSeconds: 10}
          volumeMounts: [{name: data, mountPath: /data}, {name: empty-dir, mountPath: /tmp, subPath: tmp-dir}]
      volumes: [{name: empty-dir, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: replica}
spec: {selector: {app: replica}, ports: [{name: tcp-redis, port: 6379}]}
---
apiVersion: v1
kind: Service
metadata: {name: redis-pods}
spec: {clusterIP: None, selector: {chart: redis}, ports: [{name: tcp-redis, port: 6379}]}
