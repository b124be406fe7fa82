# Two PyTorchJobs, each a master and a worker of 8 GPUs, on three nodes. No operator runs, so the pods are written out; PET_NNODES gives the size.
# Right: one job is bound whole, and the other not at all.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: v1
kind: Pod
metadata:
  name: tune-master-0
  labels: {training.kubeflow.org/operator-name: pytorchjob-controller, training.kubeflow.org/job-name: tune, training.kubeflow.org/replica-type: master, training.kubeflow.org/replica-index: "0"}
  ownerReferences: [{apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: tune, uid: job-1, controller: true}]
spec:
  schedulerName: gpufleet
  containers: [{name: c, image: none, env: [{name: PET_NNODES, value: "2"}, {name: WORLD_SIZE, value: "2"}], resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: tune-worker-0
  labels: {training.kubeflow.org/operator-name: pytorchjob-controller, training.kubeflow.org/job-name: tune, training.kubeflow.org/replica-type: worker, training.kubeflow.org/replica-index: "0"}
  ownerReferences: [{apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: tune, uid: job-1, controller: true}]
spec:
  schedulerName: gpufleet
  containers: [{name: c, image: none, env: [{name: PET_NNODES, value: "2"}, {name: WORLD_SIZE, value: "2"}], resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: distil-master-0
  labels: {training.kubeflow.org/operator-name: pytorchjob-controller, training.kubeflow.org/job-name: distil, training.kubeflow.org/replica-type: master, training.kubeflow.org/replica-index: "0"}
  ownerReferences: [{apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: distil, uid: job-2, controller: true}]
spec:
  schedulerName: gpufleet
  containers: [{name: c, image: none, env: [{name: PET_NNODES, value: "2"}, {name: WORLD_SIZE, value: "2"}], resources: {limits: {nvidia.com/gpu: 8}}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: distil-worker-0
  labels: {training.kubeflow.org/operator-name: pytorchjob-controller, training.kubeflow.org/job-name: distil, training.kubeflow.org/replica-type: worker, training.kubeflow.org/replica-index: "0"}
  ownerReferences: [{apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: distil, uid: job-2, controller: true}]
spec:
  schedulerName: gpufleet
  containers: [{name: c, image: none, env: [{name: PET_NNODES, value: "2"}, {name: WORLD_SIZE, value: "2"}], resources: {limits: {nvidia.com/gpu: 8}}}]
