# Two plain Indexed Jobs with parallelism = completions, each of two 8-GPU pods, on three nodes. They carry no gang label.
# Right: one Job is bound whole, and the other not at all.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: first}
spec:
  completionMode: Indexed
  parallelism: 2
  completions: 2
  template:
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: second}
spec:
  completionMode: Indexed
  parallelism: 2
  completions: 2
  template:
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
