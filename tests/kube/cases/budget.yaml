# Harm. A checkpointable gang of two fills both nodes, and its disruption budget allows one eviction. Once both are Ready, resume the Job `urgent`, of a
# high class.
# Right: the gang cannot leave whole within its budget, so no member is evicted.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: high}, value: 1000}
---
apiVersion: batch/v1
kind: Job
metadata: {name: pair}
spec:
  completionMode: Indexed
  parallelism: 2
  completions: 2
  template:
    metadata: {labels: {kueue.x-k8s.io/pod-group-name: pair}, annotations: {kueue.x-k8s.io/pod-group-total-count: "2", gpufleet/checkpointable: "true"}}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: pair}, spec: {minAvailable: 1, selector: {matchLabels: {job-name: pair}}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: urgent}
spec:
  suspend: true
  template:
    spec: {schedulerName: gpufleet, restartPolicy: Never, priorityClassName: high, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
