# Prometheus alert rules. Scrape each agent's metrics address and the controller's port 10277, with honor_labels.
groups:
  - name: wakeproxy
    rules:
      - alert: WakeproxyRulesStale
        expr: wakeproxy_sync_lag_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its rules; /syncError on its metrics address says why."
      - alert: WakeproxyCannotReachAPIServer
        expr: sum by (job, instance) (rate(rest_client_requests_total{code="<error>"}[5m])) > 0 and on (job, instance) wakeproxy_services
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves the last rules that it knew."
      - alert: WakeproxyRefusedByAPIServer
        expr: max by (instance) (wakeproxy_api_refused) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The API server refuses the credentials or the role of {{ $labels.instance }}, which serves the last rules that it knew."
      - alert: WakeproxyRulesKeepBeingChanged
        expr: increase(wakeproxy_repairs_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Another program on {{ $labels.instance }} keeps changing wakeproxy's rules."
      - alert: WakeproxyCannotHold
        expr: wakeproxy_obstructed > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nothing sleeps, and {{ $labels.instance }} wakes nothing, because of its network plugin or its kube-proxy; wakeproxy status says why."
      - alert: WakeproxyServiceTooLarge
        expr: max(wakeproxy_services_refused) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A Service is past a limit and refuses connections; look for ServiceTooLarge Events.
      - alert: WakeproxyHeldConnectionsFail
        expr: sum by (namespace, service) (increase(wakeproxy_hold_outcomes_total{outcome=~"timed_out|refused"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Connections to {{ $labels.namespace }}/{{ $labels.service }} were held and never served."
      - alert: WakeproxyWakesTimeOut
        expr: sum by (namespace, group) (increase(wakeproxy_group_wake_failures_total{cause="timed_out"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "No pod became ready in a wake; see wakeproxy status {{ $labels.namespace }}/{{ $labels.group }}."
      - alert: WakeproxyCannotScaleUp
        expr: sum by (namespace, group) (increase(wakeproxy_group_wake_failures_total{cause="not_scaled"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A wake could not scale a workload up; see wakeproxy status {{ $labels.namespace }}/{{ $labels.group }}."
      - alert: WakeproxyHasNoController
        expr: absent(wakeproxy_controller_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller is at work, so nothing wakes.
