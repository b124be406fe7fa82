# A Job of a low PriorityClass, with no gpufleet annotation, fills the only node. Once it runs, resume the Job `urgent`, of a high class.
# Right: filler's pod is stopped and urgent's is bound.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: low}, value: 10}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 1000}
---
apiVersion: batch/v1
kind: Job
metadata: {name: filler}
spec:
  template:
    spec: {schedulerName: gpufleet, restartPolicy: Never, priorityClassName: low, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: urgent}
spec:
  suspend: true
  template:
    spec: {schedulerName: gpufleet, restartPolicy: Never, priorityClassName: high, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
