# A gang of two GPU workers and a CPU-only head. The GPU nodes are tainted, and only the workers tolerate that.
# Right: all three are bound, the head on cpu-1.
{apiVersion: v1, kind: Node, metadata: {name: cpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, spec: {taints: [{key: nvidia.com/gpu, effect: NoSchedule}]}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, spec: {taints: [{key: nvidia.com/gpu, effect: NoSchedule}]}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: head, labels: {kueue.x-k8s.io/pod-group-name: crew}, annotations: {kueue.x-k8s.io/pod-group-total-count: "3"}}
spec: {schedulerName: gpufleet, containers: [{name: c, image: none, resources: {limits: {cpu: 4}}}]}
---
apiVersion: v1
kind: Pod
metadata: {name: worker-0, labels: {kueue.x-k8s.io/pod-group-name: crew}, annotations: {kueue.x-k8s.io/pod-group-total-count: "3"}}
spec: {schedulerName: gpufleet, tolerations: [{key: nvidia.com/gpu, operator: Exists}], containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: v1
kind: Pod
metadata: {name: worker-1, labels: {kueue.x-k8s.io/pod-group-name: crew}, annotations: {kueue.x-k8s.io/pod-group-total-count: "3"}}
spec: {schedulerName: gpufleet, tolerations: [{key: nvidia.com/gpu, operator: Exists}], containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
