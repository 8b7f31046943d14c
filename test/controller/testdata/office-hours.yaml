# Both namespaces ask for office hours. The first has no idle-after, and the second has no Service.
# The test replaces the window by one that is closed.
apiVersion: v1
kind: Namespace
metadata:
  name: hours
  annotations: {wakeproxy.io/awake: WINDOW}
---
apiVersion: v1
kind: Namespace
metadata:
  name: batch
  annotations: {wakeproxy.io/idle-after: 10s, wakeproxy.io/together: "true", wakeproxy.io/awake: WINDOW}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: report, namespace: batch}
spec:
  schedule: "0 3 * * *"
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: report, image: lab}]}}}}
