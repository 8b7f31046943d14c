# The shape of a PostgreSQL chart: a claim, scratch space in emptyDirs, three Services, and a backup that dials the pod.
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
        - name: postgres
          image: postgres:lab
          env:
            - {name: PGDATA, value: /postgresql/data}
            - {name: PATH, value: /usr/lib/postgresql/15/bin:/usr/bin}
          command:
            - sh
            - -ec
            - |
              chown nobody /postgresql
              as_nobody="setpriv --reuid=nobody --regid=nogroup --clear-groups"
              if [ ! -d $PGDATA ]; then
                $as_nobody initdb --username=postgres --no-sync
                echo 'host all all all trust' >>$PGDATA/pg_hba.conf
              fi
              exec $as_nobody postgres -h '*' -k /tmp
          ports: [{name: tcp-postgresql, containerPort: 5432}]
          readinessProbe:
            exec: {command: [pg_isready, --host=127.0.0.1, --username=postgres]}
            periodSeconds: 5
            timeoutSeconds: 10
          volumeMounts:
            - {name: data, mountPath: /postgresql}
            - {name: empty-dir, mountPath: /tmp, subPath: tmp-dir}
            - {name: empty-dir, mountPath: /opt/postgresql/conf, subPath: conf-dir}
            - {name: dshm, mountPath: /dev/shm}
      volumes: [{name: empty-dir, emptyDir: {}}, {name: dshm, emptyDir: {medium: Memory}}]
---
apiVersion: v1
kind: Service
metadata: {name: db}
spec: {selector: {app: db}, ports: [{name: tcp-postgresql, port: 5432, targetPort: tcp-postgresql}]}
---
apiVersion: v1
kind: Service
metadata: {name: db-pods}
spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {app: db}, ports: [{name: tcp-postgresql, port: 5432, targetPort: tcp-postgresql}]}
---
apiVersion: v1
kind: Service
metadata: {name: db-metrics}
spec: {selector: {app: db}, ports: [{name: http-metrics, port: 9187}]}
---
# The test gives it a time that comes.
apiVersion: batch/v1
kind: CronJob
metadata: {name: backup}
spec:
  schedule: "0 0 31 2 *"
  timeZone: Etc/UTC
  jobTemplate:
    metadata: {labels: {app: backup}}
    spec:
      template:
        metadata: {labels: {app: backup}}
        spec:
          restartPolicy: OnFailure
          containers: [{name: dump, image: "postgres:lab", command: [/usr/lib/postgresql/15/bin/pg_dump, -h, db-0.db-pods, -U, postgres]}]
