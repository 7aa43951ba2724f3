# docs/kubernetes.md shows these values in use.

region: local

# Build it from infra/Dockerfile. The tag defaults to the chart's appVersion.
image:
  repository: mutoscope
  tag: ""
  pullPolicy: IfNotPresent

# Keys of Secrets that you create. Each pod gets only those that it needs.
secrets:
  natsUrl: { name: mutoscope, key: nats-url } # with the `service` role's credentials
  postgresUrl: { name: mutoscope, key: postgres-url }
  operatorKey: { name: mutoscope, key: operator-key }
  hfToken: { name: mutoscope, key: hf-token, optional: true }

# The text of the routing configuration, in TOML. Give every region the same.
config: ""

# Each key is the name that requests use. With no models, the chart serves `builtin`.
#
#   wan:
#     file: |                    # the text of a model file
#       model = "diffusers:Wan-AI/Wan2.2-TI2V-5B-Diffusers"
#     maxReplicas: 20            # and any other key of `workers`
#     canary:                    # a second version, beside the first
#       file: ...
#       replicas: 1
models: {}

# For every pod. Each service below takes these keys and `image` too, and so do a model and its
# canary. Maps are merged from the general to the particular, and lists are joined.
pods:
  env: {} # NAME: value, or NAME: {secretKeyRef: ...}
  envFrom: []
  volumes: []
  volumeMounts: []
  labels: {}
  annotations: {}
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch # or each start would walk the whole volume
    seccompProfile: { type: RuntimeDefault }

workers:
  gpus: 1 # for each worker, which splits a job among them. With 0 it runs on the CPU.
  gpuResource: nvidia.com/gpu
  resources:
    requests: { cpu: "2", memory: 12Gi }
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  minReplicas: 0
  maxReplicas: 8
  replicas: 1 # of a canary, and of every model if autoscaling is off
  onlyRegion: false # true if no other region runs the model, to scale on the demand of them all
  jobSeconds: 60 # these two are estimates, which the fleet uses until it has measured them
  startSeconds: 600
  startTimeoutSeconds: 1800 # a worker that is not warm by then is restarted
  graceSeconds: 330 # how long a worker that must stop goes on with its job
  maxSurge: 25% # in an update, an old worker stays until a new one is warm
  maxUnavailable: 0
  disruptionBudget: 25% # the workers that node drains may take at once
  serviceAccountAnnotations: {}

# One volume of weights and compiled code for all workers, so its class must be able to share it
# among nodes. On a single node, ReadWriteOnce will do. Without it, each pod downloads and compiles.
cache:
  enabled: true
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  size: 200Gi

gateway:
  replicas: 2
  resources:
    requests: { cpu: "1", memory: 1Gi }
  graceSeconds: 600 # how long a gateway that must stop stays with its interactive jobs
  defaultModel: "" # for requests that name none
  publicUrl: "" # what a video_url begins with. Default: the ingress, if it has a tlsSecret.
  corsOrigins: []
  allowHosts: [] # private hosts for image_url and webhook_url. See also networkPolicy.egress.
  guard: "" # package.module:Class
  tlsSecret: "" # a Secret of type kubernetes.io/tls, which makes the gateway speak HTTPS
  # Where background jobs' videos are kept. With neither a bucket nor a claim, it is the ledger.
  videos:
    s3: "" # s3://BUCKET/PREFIX
    s3Secret: "" # a Secret of AWS_* variables
    existingClaim: "" # a volume that all gateways can write
  service:
    type: ClusterIP
    port: 8080
    annotations: {}
  serviceAccountAnnotations: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}
  paths: [/v1] # the console is at /

router:
  replicas: 2

aggregator:
  replicas: 2

# Without a store there is no connector either.
store:
  enabled: true
  shards: 1
  replicas: 2 # of each shard
  storageClass: ""
  size: 100Gi
  tlsSecret: "" # for Arrow Flight on stores and connectors, with tls.crt, tls.key and ca.crt
  resources:
    requests: { cpu: "1", memory: 2Gi }

connector:
  replicas: 2
  resources:
    requests: { cpu: "1", memory: 1Gi }

# Needs KEDA, and a Prometheus that scrapes this release and labels it with its `namespace`.
autoscaling:
  enabled: true
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
  pollSeconds: 15
  scaleDownSeconds: 60 # the figure holds its own peaks, so this can be short
  triggerMetadata: {} # more for KEDA's Prometheus scaler, such as authModes
  authenticationRef: {}

# One small pod that marks busy workers, so that scaling down takes idle ones first.
deletionCost:
  enabled: true
  admissionPolicy: true # confines it to that mark. Installing this needs cluster-wide rights.
  resources:
    requests: { cpu: 50m, memory: 128Mi }

# A PodMonitor and alerts for the Prometheus operator, and a dashboard for Grafana's sidecar.
monitoring:
  enabled: true
  labels: {} # whatever your Prometheus selects them by
  scrapeSeconds: 15

networkPolicy:
  enabled: true
  # Lists of NetworkPolicy peers. An empty list admits nobody.
  callers: [] # may reach the gateways
  readers: [] # may reach the stores and connectors over Arrow Flight
  prometheus:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
  # Lists of NetworkPolicy egress rules. Gateways and workers may also reach public addresses.
  egress:
    nats: [ports: [port: 4222]]
    postgres: [ports: [port: 5432]]
    kubernetes: [ports: [port: 443, port: 6443, port: 8443]] # for deletionCost
    gateway: [] # such as allowHosts, or S3 at a private address
    worker: []
    all: [] # such as an OTLP collector
