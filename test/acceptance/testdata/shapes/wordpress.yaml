# The shape of a WordPress chart: an init container unpacks the site and needs the database, and uploads go to a claim.
# Redis stands in for the database.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db-pods
  selector: {matchLabels: {app: db}}
  volumeClaimTemplates:
    - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
  template:
    metadata: {labels: {app: db}}
    spec:
      containers:
        - name: redis
          image: pause:lab
          command: [redis-server, --dir, /data, --protected-mode, "no"]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, timeoutSeconds: 10}
          volumeMounts: [{name: data, mountPath: /data}, {name: empty-dir, mountPath: /tmp, subPath: tmp-dir}]
      volumes: [{name: empty-dir, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: db}
spec: {selector: {app: db}, ports: [{name: tcp-redis, port: 6379}]}
---
apiVersion: v1
kind: Service
metadata: {name: db-pods}
spec: {clusterIP: None, selector: {app: db}, ports: [{name: tcp-redis, port: 6379}]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: uploads}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: blog}
spec:
  selector: {matchLabels: {app: blog}}
  template:
    metadata: {labels: {app: blog}}
    spec:
      initContainers:
        - name: prepare
          image: pause:lab
          command:
            - sh
            - -ec
            - |
              mkdir -p /out/base-dir /out/conf-dir
              until redis-cli -e -h db incr starts >/out/base-dir/starts; do sleep 1; done
              echo 'daemon off; user root; pid /tmp/pid; events {}
                http { server { listen 8080; root /opt/blog; location /uploads/ { root /blog; dav_methods PUT; create_full_put_path on; } } }' >/out/conf-dir/nginx.conf
          volumeMounts: [{name: empty-dir, mountPath: /out}]
      containers:
        - name: nginx
          image: pause:lab
          command: [nginx, -c, /opt/nginx/conf/nginx.conf]
          ports: [{name: http, containerPort: 8080}]
          readinessProbe: {httpGet: {path: /starts, port: http}, periodSeconds: 2, timeoutSeconds: 10}
          volumeMounts:
            - {name: uploads, mountPath: /blog}
            - {name: empty-dir, mountPath: /tmp, subPath: tmp-dir}
            - {name: empty-dir, mountPath: /opt/blog, subPath: base-dir}
            - {name: empty-dir, mountPath: /opt/nginx/conf, subPath: conf-dir}
      volumes: [{name: empty-dir, emptyDir: {}}, {name: uploads, persistentVolumeClaim: {claimName: uploads}}]
---
apiVersion: v1
kind: Service
metadata: {name: blog}
spec: {selector: {app: blog}, ports: [{name: http, port: 80, targetPort: http}]}
