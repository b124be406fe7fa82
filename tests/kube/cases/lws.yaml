# A LeaderWorkerSet of two groups, each a leader and a worker of 8 GPUs, on three nodes. No operator runs, so the pods are written out, without their
# StatefulSets.
# Right: one group is bound whole, and the other not at all.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: v1
kind: Pod
metadata:
  name: chat-0
  labels: {leaderworkerset.sigs.k8s.io/name: chat, leaderworkerset.sigs.k8s.io/group-index: "0", leaderworkerset.sigs.k8s.io/group-key: key0, leaderworkerset.sigs.k8s.io/worker-index: "0"}
  annotations: {leaderworkerset.sigs.k8s.io/size: "2"}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: chat-0-1
  labels: {leaderworkerset.sigs.k8s.io/name: chat, leaderworkerset.sigs.k8s.io/group-index: "0", leaderworkerset.sigs.k8s.io/group-key: key0, leaderworkerset.sigs.k8s.io/worker-index: "1"}
  annotations: {leaderworkerset.sigs.k8s.io/size: "2"}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: chat-1
  labels: {leaderworkerset.sigs.k8s.io/name: chat, leaderworkerset.sigs.k8s.io/group-index: "1", leaderworkerset.sigs.k8s.io/group-key: key1, leaderworkerset.sigs.k8s.io/worker-index: "0"}
  annotations: {leaderworkerset.sigs.k8s.io/size: "2"}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: v1
kind: Pod
metadata:
  name: chat-1-1
  labels: {leaderworkerset.sigs.k8s.io/name: chat, leaderworkerset.sigs.k8s.io/group-index: "1", leaderworkerset.sigs.k8s.io/group-key: key1, leaderworkerset.sigs.k8s.io/worker-index: "1"}
  annotations: {leaderworkerset.sigs.k8s.io/size: "2"}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
