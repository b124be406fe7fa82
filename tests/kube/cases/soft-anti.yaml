# Three 1-GPU replicas prefer not to share a node, and three nodes are empty. Needs the deployment and replicaset controllers.
# Right: one on each node.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1, labels: {kubernetes.io/hostname: gpu-1}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2, labels: {kubernetes.io/hostname: gpu-2}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3, labels: {kubernetes.io/hostname: gpu-3}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: embed}
spec:
  replicas: 3
  selector: {matchLabels: {app: embed}}
  template:
    metadata: {labels: {app: embed}}
    spec:
      schedulerName: gpufleet
      affinity: {podAntiAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100, podAffinityTerm: {labelSelector: {matchLabels: {app: embed}}, topologyKey: kubernetes.io/hostname}}]}}
      containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]
