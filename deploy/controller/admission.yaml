# make manifests generates this file from deploy/chart/templates/controller-admission.yaml.
# Whoever can patch a workload or a pod can run any image, and RBAC cannot grant one field. This leaves the controller
# at most one field of each kind's spec, and a few annotations.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wakeproxy-controller
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["postgresql.cnpg.io"], apiVersions: ["*"], resources: ["clusters"], operations: [UPDATE]}
      - {apiGroups: ["batch"], apiVersions: ["*"], resources: ["cronjobs"], operations: [UPDATE]}
      - {apiGroups: ["apps"], apiVersions: ["*"], resources: ["deployments"], operations: [UPDATE]}
      - {apiGroups: ["autoscaling"], apiVersions: ["*"], resources: ["horizontalpodautoscalers"], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: ["*"], resources: ["pods"], operations: [UPDATE]}
      - {apiGroups: ["postgresql.cnpg.io"], apiVersions: ["*"], resources: ["poolers"], operations: [UPDATE]}
      - {apiGroups: ["apps"], apiVersions: ["*"], resources: ["replicasets"], operations: [UPDATE]}
      - {apiGroups: ["argoproj.io"], apiVersions: ["*"], resources: ["rollouts"], operations: [UPDATE]}
      - {apiGroups: ["keda.sh"], apiVersions: ["*"], resources: ["scaledobjects"], operations: [UPDATE]}
      - {apiGroups: ["apps"], apiVersions: ["*"], resources: ["statefulsets"], operations: [UPDATE]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == "system:serviceaccount:kube-system:wakeproxy-controller"
  variables:
    # For each resource, the path below spec of the field that may change, and the annotations that may.
    - name: own
      expression: >-
        {
        "clusters.postgresql.cnpg.io": [["",""], ["status.wakeproxy.io/previous","status.wakeproxy.io/fence","cnpg.io/hibernation"]],
        "cronjobs.batch": [["suspend","",""], ["status.wakeproxy.io/previous","status.wakeproxy.io/fence"]],
        "deployments.apps": [["",""], []],
        "horizontalpodautoscalers.autoscaling": [["minReplicas","",""], ["status.wakeproxy.io/previous","status.wakeproxy.io/fence"]],
        "pods.": [["",""], ["wakeproxy.io/reprobe"]],
        "poolers.postgresql.cnpg.io": [["",""], []],
        "replicasets.apps": [["",""], []],
        "rollouts.argoproj.io": [["",""], []],
        "scaledobjects.keda.sh": [["idleReplicaCount","",""], ["status.wakeproxy.io/previous","status.wakeproxy.io/fence","autoscaling.keda.sh/paused-replicas","autoscaling.keda.sh/force-activation","wakeproxy.io/paused-for-sleep"]],
        "statefulsets.apps": [["",""], []],
        }[request.resource.resource + "." + request.resource.group]
    - {name: outer, expression: "variables.own[0][0]"}
    - {name: inner, expression: "variables.own[0][1]"}
    - {name: newSpec, expression: "dyn(object).?spec.orValue({})"}
    - {name: oldSpec, expression: "dyn(oldObject).?spec.orValue({})"}
    - {name: newPart, expression: "variables.inner != '' && variables.outer in variables.newSpec ? variables.newSpec[variables.outer] : {}"}
    - {name: oldPart, expression: "variables.inner != '' && variables.outer in variables.oldSpec ? variables.oldSpec[variables.outer] : {}"}
    - {name: newNotes, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldNotes, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - message: wakeproxy may change nothing of the spec but the field that stops or keeps pods
      expression: >-
        variables.newSpec.all(key, key == variables.outer || key in variables.oldSpec && variables.oldSpec[key] == variables.newSpec[key]) &&
        variables.oldSpec.all(key, key == variables.outer || key in variables.newSpec) &&
        variables.newPart.all(key, key == variables.inner || key in variables.oldPart && variables.oldPart[key] == variables.newPart[key]) &&
        variables.oldPart.all(key, key == variables.inner || key in variables.newPart)
    - message: wakeproxy may change no annotation but its own, and those that stop or keep pods
      expression: >-
        variables.newNotes.all(key, key in variables.own[1] || key in variables.oldNotes && variables.oldNotes[key] == variables.newNotes[key]) &&
        variables.oldNotes.all(key, key in variables.own[1] || key in variables.newNotes)
    - message: wakeproxy may not change labels, owners or finalizers
      expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wakeproxy-controller
spec:
  policyName: wakeproxy-controller
  validationActions: [Deny]
