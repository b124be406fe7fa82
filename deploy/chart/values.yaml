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

resources: {requests: {cpu: "1", memory: 1Gi}}
priorityClassName: ""
nodeSelector: {}
tolerations: []
