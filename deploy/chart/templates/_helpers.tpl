{{- define "wakeproxy.image" -}}
{{ required "set image to the name that you gave to make image PUSH=" .Values.image | quote }}
{{- end }}

{{/* The start of each pod's spec. It takes the root and the part's values. */}}
{{- define "wakeproxy.placement" -}}
{{- $part := index . 1 -}}
nodeSelector: {{ toJson $part.nodeSelector }}
{{- with $part.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with (index . 0).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The agent and its init container must be given the same flags. */}}
{{- define "wakeproxy.agentFlags" -}}
args:
  {{- if eq .Values.mode "beside" }}
  {{- if eq (int .Values.agent.metricsPort) 10249 }}
  {{- fail "in the mode beside, agent.metricsPort cannot be 10249, which is kube-proxy's" }}
  {{- end }}
  - --beside-kube-proxy
  {{- with .Values.clusterCIDR }}
  - {{ print "--cluster-cidr=" . | quote }}
  {{- end }}
  {{- else }}
  - {{ required "the mode replace needs apiServer, as no Service works before the agent does" .Values.apiServer | print "--master=" | quote }}
  - {{ required "the mode replace needs clusterCIDR, the range of the pods" .Values.clusterCIDR | print "--cluster-cidr=" | quote }}
  {{- end }}
  - --hostname-override=$(NODE_NAME)
  - --metrics-bind-address={{ ternary "0.0.0.0" "127.0.0.1" .Values.monitoring.podMonitor }}:{{ .Values.agent.metricsPort }}
  {{- if ne (int .Values.agent.drainSeconds) 20 }}
  - --drain-timeout={{ int .Values.agent.drainSeconds }}s
  {{- end }}
  {{- with .Values.proxyMode }}
  - --proxy-mode={{ . }}
  {{- end }}
  {{- range .Values.agent.args }}
  {{- if regexMatch "^--(drain-timeout|metrics-bind-address)" . }}
  {{- fail (print "agent.args has " . "; the pod must match it, so set agent.drainSeconds or agent.metricsPort") }}
  {{- end }}
  - {{ quote . }}
  {{- end }}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef: {fieldPath: spec.nodeName}
{{- end }}

{{/* Whatever wakes a workload must go by the controller's limits. */}}
{{- define "wakeproxy.limits" -}}
{{- with .Values.controller }}
{{- range .scalableKinds }}
- {{ printf "--scalable-kinds=%s.%s" .kind .group | trimSuffix "." | quote }}
{{- end }}
{{- if ne (int .maxWakeReplicas) 100 }}
- --max-wake-replicas={{ int .maxWakeReplicas }}
{{- end }}
{{- with .nodesWithoutAgent }}
- {{ print "--nodes-without-agent=" . | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* The operators' kinds that are enabled or refused, as YAML. A kind that the values add is enabled unless it says otherwise. */}}
{{- define "wakeproxy.kinds" -}}
{{- $kinds := .Files.Get "files/kinds.yaml" | fromYaml }}
{{- range $name, $own := .Values.controller.kinds }}
{{- $kind := get $kinds $name | default (dict "enabled" true) }}
{{- if $kind.refused }}{{ fail (printf "controller.kinds has %s, which never sleeps: that would %s" $name $kind.refused) }}{{ end }}
{{- range $key, $value := $own }}{{ $_ := set $kind $key $value }}{{ end }}
{{- if and $kind.enabled (not $kind.refused) (not (and $kind.version $kind.resource (or $kind.stop $kind.job))) }}
{{- fail (printf "controller.kinds has %s, which is not among the shipped kinds; give its version, resource and stop" $name) }}
{{- end }}
{{- $_ := set $kinds $name $kind }}
{{- end }}
{{- range $name, $kind := $kinds }}
{{- if not (or $kind.enabled $kind.refused) }}{{ $_ := unset $kinds $name }}{{ end }}
{{- end }}
{{- toYaml $kinds }}
{{- end }}

{{/* The API group in a name such as Rollout.argoproj.io. */}}
{{- define "wakeproxy.groupOf" }}{{ splitList "." . | rest | join "." }}{{ end }}

{{- define "wakeproxy.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
capabilities:
  drop: [ALL]
{{- end }}
