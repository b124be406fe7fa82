# Harm. Two pods ask for part of a GPU by Volcano's names, one in its limits and one in annotations, beside an ordinary GPU pod.
# Right: `whole` is bound, and neither of the others is ever bound to cpu-1. They may wait.
{apiVersion: v1, kind: Node, metadata: {name: cpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, volcano.sh/vgpu-number: 10, volcano.sh/vgpu-memory: 40000, volcano.sh/vgpu-cores: 100}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: by-limit}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {cpu: 1, volcano.sh/vgpu-number: 1, volcano.sh/vgpu-memory: 8000}}}]}
---
apiVersion: v1
kind: Pod
metadata: {name: by-note, annotations: {volcano.sh/vgpu-number: "1", volcano.sh/vgpu-memory: "8000"}}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {cpu: 1}}}]}
---
apiVersion: v1
kind: Pod
metadata: {name: whole}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]}
