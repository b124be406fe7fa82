# A gang of 8+1+1+1+1 GPUs, on two nodes of 8.
# Right: all five are bound.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: learner}
spec:
  template:
    metadata: {labels: {kueue.x-k8s.io/pod-group-name: mixed}, annotations: {kueue.x-k8s.io/pod-group-total-count: "5"}}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: actor}
spec:
  parallelism: 4
  template:
    metadata: {labels: {kueue.x-k8s.io/pod-group-name: mixed}, annotations: {kueue.x-k8s.io/pod-group-total-count: "5"}}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]}
