# make manifests generates this file from deploy/chart/templates/controller-config.yaml.
# The controller reads this as it starts. Its role and its admission policy must have each kind too.
apiVersion: v1
kind: ConfigMap
metadata:
  name: wakeproxy-controller
  namespace: kube-system
data:
  namespace-defaults.yaml: |
    []
  kinds.yaml: |
    Backup.postgresql.cnpg.io:
      enabled: true
      job:
        inactive:
          field: status.phase
          is:
          - completed
          - failed
          - walArchivingFailing
          - invalid backup definition
      needs:
        kind: Cluster.postgresql.cnpg.io
        name: spec.cluster.name
      resource: backups
      version: v1
    Cluster.postgresql.cnpg.io:
      changing:
        field: status.phase
        isNot:
        - Cluster in healthy state
      down:
        condition: cnpg.io/hibernation
        is:
        - "True"
      enabled: true
      mustRun:
      - because: follows another cluster
        field: spec.replica.enabled
        is:
        - "true"
      - because: replicates with other clusters
        field: spec.replica.primary
        isNot:
        - ""
      pods:
        addedLabels:
        - cnpg.io/instanceRole
        - cnpg.io/instanceName
        - role
        count: spec.instances
        labels:
          cnpg.io/podRole: instance
        nameLabel: cnpg.io/cluster
        resources: spec.resources
      resource: clusters
      stop:
        annotation: cnpg.io/hibernation
        value: "on"
      version: v1
    Elasticsearch.elasticsearch.k8s.elastic.co:
      refused: delete its claims
    Galera.mariadb.openstack.org:
      refused: break up a Galera cluster
    Kafka.kafka.strimzi.io:
      refused: remove brokers that have data
    KafkaNodePool.kafka.strimzi.io:
      refused: remove brokers that have data
    MariaDB.k8s.mariadb.com:
      refused: break up a Galera cluster
    Pooler.postgresql.cnpg.io:
      enabled: true
      needs:
        kind: Cluster.postgresql.cnpg.io
        name: spec.cluster.name
      pods:
        stateless: true
      resource: poolers
      stop:
        scale: spec.instances
      version: v1
    Rollout.argoproj.io:
      changing:
        field: status.phase
        is:
        - Progressing
        - Paused
      enabled: true
      pods:
        addedLabels:
        - rollouts-pod-template-hash
        template: spec.template
        templateFrom: spec.workloadRef
      resource: rollouts
      stop:
        scale: spec.replicas
      version: v1alpha1
    ScheduledBackup.postgresql.cnpg.io:
      enabled: true
      job:
        inactive:
          field: spec.suspend
          is:
          - "true"
        lastRun: status.lastCheckTime
        schedule: spec.schedule
      needs:
        kind: Cluster.postgresql.cnpg.io
        name: spec.cluster.name
      resource: scheduledbackups
      version: v1
    StrimziPodSet.core.strimzi.io:
      refused: remove brokers that have data
