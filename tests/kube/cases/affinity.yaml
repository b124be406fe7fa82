# Two 1-GPU pods must be on the node of a pod that already runs on gpu-2.
# Right: both are bound to gpu-2.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1, labels: {kubernetes.io/hostname: gpu-1}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2, labels: {kubernetes.io/hostname: gpu-2}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3, labels: {kubernetes.io/hostname: gpu-3}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: cache, labels: {app: cache}}, spec: {nodeName: gpu-2, containers: [{name: c, image: none}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: reader}
spec:
  parallelism: 2
  template:
    spec:
      schedulerName: gpufleet
      restartPolicy: Never
      affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{labelSelector: {matchLabels: {app: cache}}, topologyKey: kubernetes.io/hostname}]}}
      containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]
