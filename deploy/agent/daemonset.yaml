# make manifests generates this file from deploy/chart/templates/agent.yaml.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wakeproxy
  namespace: kube-system
  labels: {app.kubernetes.io/name: wakeproxy}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: wakeproxy}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels: {app.kubernetes.io/name: wakeproxy}
    spec:
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"operator":"Exists"}]
      serviceAccountName: wakeproxy
      hostNetwork: true
      priorityClassName: system-node-critical
      # After it has drained, the agent may take 10 s to hand its Services to kube-proxy.
      terminationGracePeriodSeconds: 40
      initContainers:
        # A container's /proc/sys is read-only unless it is privileged.
        - name: sysctls
          image: "wakeproxy-image"
          command: [/usr/local/bin/wakeproxy, --init-only]
          args:
            - "--master=$(API_SERVER)"
            - "--cluster-cidr=$(CLUSTER_CIDR)"
            - --hostname-override=$(NODE_NAME)
            - --metrics-bind-address=127.0.0.1:10249
          envFrom:
            - configMapRef: {name: wakeproxy}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext: {privileged: true}
      containers:
        - name: wakeproxy
          image: "wakeproxy-image"
          args:
            - "--master=$(API_SERVER)"
            - "--cluster-cidr=$(CLUSTER_CIDR)"
            - --hostname-override=$(NODE_NAME)
            - --metrics-bind-address=127.0.0.1:10249
          envFrom:
            - configMapRef: {name: wakeproxy}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # NET_RAW is for finishing a waiting client's handshake, for legacy iptables, for telling probes from use, and for
              # sending again a held packet that the kernel has dropped.
              add: [NET_ADMIN, NET_RAW]
          resources: {"requests":{"cpu":"50m","memory":"64Mi"}}
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: 10249}
            periodSeconds: 2
          # A restart cannot bring the API server back, and ends relayed connections: be patient.
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /livez, port: 10249}
            periodSeconds: 30
            failureThreshold: 10
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
