# Four 1-GPU replicas must be spread over two zones, with DoNotSchedule. Needs the deployment and replicaset controllers.
# Right: two in each zone.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1, labels: {topology.kubernetes.io/zone: east}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2, labels: {topology.kubernetes.io/zone: east}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3, labels: {topology.kubernetes.io/zone: west}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: score}
spec:
  replicas: 4
  selector: {matchLabels: {app: score}}
  template:
    metadata: {labels: {app: score}}
    spec:
      schedulerName: gpufleet
      topologySpreadConstraints: [{maxSkew: 1, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: score}}, topologyKey: topology.kubernetes.io/zone}]
      containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]
