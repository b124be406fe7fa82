# The fleet file has `teams: [{name: vision, limit: 8}]`. Of two 8-GPU Jobs in the namespace vision, one names a queue that is no listed team.
# Right: one pod is bound, so the namespace keeps to its limit.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: vision}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: plain, namespace: vision}
spec:
  template:
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: renamed, namespace: vision}
spec:
  template:
    metadata: {labels: {kueue.x-k8s.io/queue-name: unlisted}}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
