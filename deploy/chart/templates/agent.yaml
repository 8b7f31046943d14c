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
      maxUnavailable: {{ .Values.agent.maxUnavailable }}
  template:
    metadata:
      labels: {app.kubernetes.io/name: wakeproxy}
    spec:
      {{- include "wakeproxy.placement" (list . .Values.agent) | nindent 6 }}
      serviceAccountName: wakeproxy
      hostNetwork: true
      priorityClassName: system-node-critical
      # After it has drained, the agent may take 10 s to hand its Services to kube-proxy.
      terminationGracePeriodSeconds: {{ add .Values.agent.drainSeconds 20 }}
      {{- if and (eq .Values.mode "replace") .Values.agent.setSysctls }}
      initContainers:
        # A container's /proc/sys is read-only unless it is privileged.
        - name: sysctls
          image: {{ include "wakeproxy.image" . }}
          command: [/usr/local/bin/wakeproxy, --init-only]
          {{- include "wakeproxy.agentFlags" . | nindent 10 }}
          securityContext: {privileged: true}
      {{- end }}
      containers:
        - name: wakeproxy
          image: {{ include "wakeproxy.image" . }}
          {{- include "wakeproxy.agentFlags" . | nindent 10 }}
          {{- if .Values.monitoring.podMonitor }}
          ports:
            - {name: metrics, containerPort: {{ .Values.agent.metricsPort }}}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # NET_RAW is for finishing a waiting client's handshake, for legacy iptables, for telling probes from use, and for
              # sending again a held packet that the kernel has dropped.
              add: [NET_ADMIN, NET_RAW]
          resources: {{ toJson .Values.agent.resources }}
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: {{ .Values.agent.metricsPort }}}
            periodSeconds: 2
          # A restart cannot bring the API server back, and ends relayed connections: be patient.
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /livez, port: {{ .Values.agent.metricsPort }}}
            periodSeconds: 30
            failureThreshold: 10
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
