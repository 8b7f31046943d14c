# HAProxy sends a request to the cluster IP that its path names, and tries to connect only once.
apiVersion: apps/v1
kind: Deployment
metadata: {name: haproxy}
spec:
  selector: {matchLabels: {app: haproxy}}
  template:
    metadata: {labels: {app: haproxy}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: haproxy
          image: pause:lab
          command:
            - sh
            - -ec
            - |
              cat >/haproxy.cfg <<EOF
              global
                maxconn 100
              listen web
                bind :8000
                mode http
                timeout connect 5s
                timeout client 5m
                timeout server 5m
                retries 0
                option http-server-close
                http-request set-dst path,word(1,/)
                server by-path 0.0.0.0:80
              EOF
              exec haproxy -f /haproxy.cfg
          readinessProbe: {tcpSocket: {port: 8000}, periodSeconds: 2}
