# Three 1-GPU replicas must not share a node, and there are two nodes. Needs the deployment and replicaset controllers.
# Right: one on each node, and the third waits.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1, labels: {kubernetes.io/hostname: gpu-1}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2, labels: {kubernetes.io/hostname: gpu-2}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: guard}
spec:
  replicas: 3
  selector: {matchLabels: {app: guard}}
  template:
    metadata: {labels: {app: guard}}
    spec:
      schedulerName: gpufleet
      affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{labelSelector: {matchLabels: {app: guard}}, topologyKey: kubernetes.io/hostname}]}}
      containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]
