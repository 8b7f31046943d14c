# Keeps the Service "settling" in that phase, by refusing every step that would end it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: keep-settling}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [services], resourceNames: [settling]}
      - {apiGroups: [apps], apiVersions: [v1], operations: [UPDATE], resources: [deployments/scale], resourceNames: [settling]}
  validations:
    - message: frozen
      expression: >-
        request.resource.resource == 'services' &&
        oldObject.metadata.?annotations['wakeproxy.io/phase'].orValue('') != 'settling'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: keep-settling}
spec: {policyName: keep-settling, validationActions: [Deny]}
