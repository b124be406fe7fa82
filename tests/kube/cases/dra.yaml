# Three pods each claim one GPU through a ResourceClaimTemplate. Two nodes offer one each in a ResourceSlice, and a third offers none.
# Right: two are bound, each with its claim allocated to its node's device and reserved for it. The third waits.
{apiVersion: v1, kind: Node, metadata: {name: cpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: gpu.nvidia.com}, spec: {selectors: [{cel: {expression: 'device.driver == "gpu.nvidia.com"'}}]}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: gpu-1}
spec: {driver: gpu.nvidia.com, nodeName: gpu-1, pool: {name: gpu-1, generation: 1, resourceSliceCount: 1}, devices: [{name: card-0}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: gpu-2}
spec: {driver: gpu.nvidia.com, nodeName: gpu-2, pool: {name: gpu-2, generation: 1, resourceSliceCount: 1}, devices: [{name: card-0}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: one-gpu}
spec: {spec: {devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: infer}
spec:
  parallelism: 3
  template:
    spec:
      schedulerName: gpufleet
      restartPolicy: Never
      resourceClaims: [{name: gpu, resourceClaimTemplateName: one-gpu}]
      containers: [{name: c, image: none, resources: {claims: [{name: gpu}]}}]
