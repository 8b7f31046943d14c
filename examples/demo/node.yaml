apiVersion: v1
kind: Node
metadata:
  name: node1
status:
  addresses:
    - {type: InternalIP, address: 192.168.10.11}
