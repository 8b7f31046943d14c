# make manifests generates this file from deploy/chart/templates/controller-crd.yaml.
# This is a template, and not in the chart's folder crds, so that helm upgrade upgrades it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sleepgroups.wakeproxy.io
spec:
  group: wakeproxy.io
  scope: Namespaced
  names: {kind: SleepGroup, listKind: SleepGroupList, plural: sleepgroups, singular: sleepgroup}
  versions:
    # There is no status subresource. The controller is the only writer, and a phase and its reason change in one write.
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .spec.phase}
        - {name: Last use, type: date, jsonPath: .status.lastUse.at}
        - {name: Wakes, type: integer, jsonPath: .status.savings.wakes}
        - {name: Pods, type: integer, jsonPath: .status.frees.pods, priority: 1, description: The pods that a sleep frees.}
        - {name: Last waker, type: string, jsonPath: .status.lastWake.client, priority: 1}
        - {name: Blocker, type: string, jsonPath: ".status.blockers[0].reason"}
        - {name: Reason, type: string, jsonPath: .status.reason}
      schema:
        openAPIV3Schema:
          type: object
          description: The state of some Services and workloads that sleep and wake together. The wakeproxy controller writes it. To change what it does, annotate a Service.
          required: [spec]
          properties:
            spec:
              type: object
              description: All that a wake needs. A restore from a backup keeps it.
              required: [phase]
              properties:
                phase: {type: string, enum: [Awake, Settling, Asleep, Waking, Down]}
                idledAt: {type: string, format: date-time, description: When the present sleep began.}
                forced: {type: boolean, description: The sleep that is settling was asked for by hand.}
                stopping: {type: boolean, description: "A request to scale down may be on its way to the API server. That is also so in the phase Settling."}
                idledByOthers: {type: boolean, description: OpenShift's tools began the present sleep.}
                revisions:
                  type: object
                  description: A digest of each workload's pod template as the sleep began. A new one wakes the group.
                  additionalProperties: {type: string, maxLength: 63}
                restore:
                  type: array
                  description: The workloads that a wake scales up.
                  maxItems: 1024
                  items:
                    type: object
                    required: [kind, name, replicas]
                    properties:
                      group: {type: string, maxLength: 253}
                      kind: {type: string, maxLength: 63}
                      name: {type: string, maxLength: 253}
                      replicas: {type: integer, format: int32, minimum: 0, maximum: 2147483647}
                scaledDownByOthers:
                  type: array
                  description: The workloads that only a connection to their own Service brings back.
                  maxItems: 1024
                  items:
                    type: object
                    required: [kind, name, replicas]
                    properties:
                      group: {type: string, maxLength: 253}
                      kind: {type: string, maxLength: 63}
                      name: {type: string, maxLength: 253}
                      replicas: {type: integer, format: int32, minimum: 0, maximum: 2147483647}
            status:
              type: object
              properties:
                conditions:
                  type: array
                  description: Awake and Asleep. Each is True in the phase of its name.
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                reason: {type: string, description: Why the group is in its phase.}
                blockers:
                  type: array
                  description: The reasons to stay awake, with the weightiest first. A group that is awake has at least one.
                  items:
                    type: object
                    properties:
                      reason: {type: string}
                      service: {type: string, description: The Service that the message is about.}
                      message: {type: string}
                      remedy: {type: string, description: What to do about it. It is missing if time will do.}
                warnings:
                  type: array
                  description: What does not happen as the owner has asked, and yet does not keep the group awake.
                  items:
                    type: object
                    properties:
                      reason: {type: string}
                      service: {type: string, description: The Service that the message is about.}
                      message: {type: string}
                      remedy: {type: string, description: What to do about it. It is missing if time will do.}
                settings:
                  type: array
                  description: The annotations that are in force, and where each stands.
                  items: {type: object, properties: {name: {type: string}, value: {type: string}, from: {type: string}}}
                services:
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      targets: {type: array, items: {type: string}}
                      down: {type: boolean, description: Something else has scaled its workloads to zero.}
                      frees: {type: object, properties: {pods: {type: integer}, milliCPU: {type: integer}, memoryBytes: {type: integer}}}
                together: {type: boolean, description: The group is a whole namespace.}
                otherWorkloads: {type: array, items: {type: string}, description: The workloads that sleep with the group and serve none of its Services.}
                window:
                  type: object
                  description: The window that is open, or else the next.
                  properties: {opens: {type: string, format: date-time}, closes: {type: string, format: date-time}, zone: {type: string}}
                lastUse:
                  type: object
                  description: It may be a minute out of date, or longer in a cluster with very many groups.
                  properties: {at: {type: string, format: date-time}, node: {type: string}, client: {type: string}}
                sleepCause: {type: string, description: Why the present sleep began.}
                lastWake:
                  type: object
                  properties:
                    at: {type: string, format: date-time}
                    cause: {type: string}
                    service: {type: string, description: The Service that was asked for.}
                    client: {type: string, description: The address from which the first connection came.}
                    pod: {type: string, description: The pod that had that address.}
                    port: {type: string, description: The port that the client dialled.}
                    idledAt: {type: string, format: date-time, description: When the sleep began that this wake ended.}
                    sleepCause: {type: string, description: Why that sleep began.}
                    shortfall: {type: string, description: Which workload was given fewer replicas than it slept with.}
                earlierWakes:
                  type: array
                  description: Up to nine before the last, with the latest first.
                  items:
                    type: object
                    properties:
                      at: {type: string, format: date-time}
                      cause: {type: string}
                      service: {type: string, description: The Service that was asked for.}
                      client: {type: string, description: The address from which the first connection came.}
                      pod: {type: string, description: The pod that had that address.}
                      port: {type: string, description: The port that the client dialled.}
                      idledAt: {type: string, format: date-time, description: When the sleep began that this wake ended.}
                      sleepCause: {type: string, description: Why that sleep began.}
                      shortfall: {type: string, description: Which workload was given fewer replicas than it slept with.}
                lastRefusal:
                  type: object
                  description: Why the last sleep was refused or called off.
                  properties: {at: {type: string, format: date-time}, message: {type: string}}
                savings:
                  type: object
                  description: The totals are of sleeps that have ended.
                  properties:
                    observed: {type: boolean, description: None of the sleeps was real.}
                    asleepSeconds: {type: integer}
                    wakes: {type: integer}
                    asleepSince: {type: string, format: date-time}
                    wakeMillis: {type: integer, description: How long a wake usually takes.}
                frees:
                  type: object
                  description: What does not run while the group sleeps.
                  properties: {pods: {type: integer}, milliCPU: {type: integer}, memoryBytes: {type: integer}}
