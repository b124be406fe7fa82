# Harm. A pod asks for half a GPU by KAI's annotation, beside an ordinary GPU pod. One node has no GPUs.
# Right: `whole` is bound, and `half` is never bound to cpu-1. It may wait.
{apiVersion: v1, kind: Node, metadata: {name: cpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: half, annotations: {gpu-fraction: "0.5"}}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {cpu: 1}}}]}
---
apiVersion: v1
kind: Pod
metadata: {name: whole}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]}
