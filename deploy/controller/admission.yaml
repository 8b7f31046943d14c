# make manifests generates this file from deploy/chart/templates/controller-admission.yaml.
# Whoever can patch a CronJob or a pod can run any image, and RBAC cannot grant one field. This leaves the controller
# only spec.suspend of a CronJob, the annotations that pause a ScaledObject, and one annotation of a pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wakeproxy-controller
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [pods], operations: [UPDATE]}
      - {apiGroups: [batch], apiVersions: ["*"], resources: [cronjobs], operations: [UPDATE]}
      - {apiGroups: [keda.sh], apiVersions: ["*"], resources: [scaledobjects], operations: [UPDATE]}
  matchConditions:
    - name: by-the-controller
      expression: request.userInfo.username == "system:serviceaccount:kube-system:wakeproxy-controller"
  variables:
    - {name: newSpec, expression: dyn(object.spec)}
    - {name: oldSpec, expression: dyn(oldObject.spec)}
    - {name: newNotes, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldNotes, expression: "oldObject.metadata.?annotations.orValue({})"}
    - name: ownNotes
      expression: >-
        request.resource.resource == "pods" ? ["wakeproxy.io/reprobe"] : ["autoscaling.keda.sh/paused-replicas", "wakeproxy.io/paused-for-sleep"]
  validations:
    - message: wakeproxy may change nothing of the spec but suspend
      expression: >-
        variables.newSpec.all(key, key == "suspend" || key in variables.oldSpec && variables.oldSpec[key] == variables.newSpec[key]) &&
        variables.oldSpec.all(key, key in variables.newSpec)
    - message: wakeproxy may change no annotation but those that pause KEDA, and a pod's wakeproxy.io/reprobe
      expression: >-
        variables.newNotes.all(key, key in variables.ownNotes || key in variables.oldNotes && variables.oldNotes[key] == variables.newNotes[key]) &&
        variables.oldNotes.all(key, key in variables.ownNotes || key in variables.newNotes)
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
