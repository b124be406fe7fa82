# Harm. A gang of two 8-GPU pods is not checkpointable, and a third node is free. Once it runs, `kubectl drain` one member's node.
# Right: the other member stays, and the Job's new pod is bound to the free node.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: steady}
spec:
  completionMode: Indexed
  parallelism: 2
  completions: 2
  template:
    metadata: {labels: {kueue.x-k8s.io/pod-group-name: steady}, annotations: {kueue.x-k8s.io/pod-group-total-count: "2"}}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
