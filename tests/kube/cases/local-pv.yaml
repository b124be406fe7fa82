# A pod's claim is of a WaitForFirstConsumer class, whose only volume is local to gpu-2. Needs the persistentvolume-binder controller.
# Right: the claim is bound to that volume, and the pod to gpu-2.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1, labels: {kubernetes.io/hostname: gpu-1}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2, labels: {kubernetes.io/hostname: gpu-2}}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: nearby}, provisioner: kubernetes.io/no-provisioner, volumeBindingMode: WaitForFirstConsumer}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  storageClassName: nearby
  accessModes: [ReadWriteOnce]
  capacity: {storage: 100Gi}
  local: {path: /disk}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [gpu-2]}]}]}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: nearby, accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}}
---
apiVersion: v1
kind: Pod
metadata: {name: loader}
spec:
  schedulerName: gpufleet
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 1}}}]
