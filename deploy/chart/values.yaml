# Built from deploy/Dockerfile.
image: gpufleet:0.1.0
imagePullSecrets: []

# Only watch and report. The account then has no right to write, but to its own Lease.
shadow: false

# The cluster's name in the fleet file, and the keys of its `backend`, such as scheduler_name and levels.
# Each namespace that `backend.namespaces` grants gets the right that `gpufleet submit` needs.
cluster: main
backend: {}

# The rest of the fleet file, such as teams, clouds and spending_cap.
fleet: {}

# More options of `gpufleet serve`, such as --policy=fifo.
options: []

rbac:
  # To give rented pods a deadline. It is on anyway if the fleet has clouds.
  deadlines: false
  # To take HAMi's lock on nodes.
  hami: false

# One replica leads. Several need a volume that is ReadWriteMany and has working file locks, as NFS 4 has.
replicas: 1
storage:
  size: 10Gi
  className: ""

# A Secret of the type kubernetes.io/tls. With none, the chart makes a self-signed certificate.
tlsSecret: ""

# Secrets to mount, such as the sign-in's and the webhooks'. Each key becomes /etc/gpufleet-secrets/NAME/KEY.
secrets: []

# The sign-in file of docs/sign-in.md. A change to it restarts the service.
signIn: {}

monitoring:
  # For the Prometheus Operator: scrape the service, and load monitoring/alerts.yaml.
  serviceMonitor: false
  rules: false
  # A Secret that has a read-only token under the key `token`.
  tokenSecret: ""
  # The labels by which your Prometheus selects these objects, such as {release: kube-prometheus-stack}.
  labels: {}
  # With tlsSecret: the `ca` and `serverName` of its certificate, as a ServiceMonitor takes them.
  tlsConfig: {}
  # A ConfigMap of monitoring/grafana.json, with the label that Grafana's sidecar looks for.
  grafana: false

resources: {requests: {cpu: "1", memory: 1Gi}}
priorityClassName: ""
nodeSelector: {}
tolerations: []
