# Two JobSets, each of two Jobs of one 8-GPU pod, on three nodes. No operator runs, so the Jobs are written out; their labels give the set and its size.
# Right: one JobSet is bound whole, and the other not at all.
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3}, status: {capacity: {cpu: 64, memory: 256Gi, pods: 110, nvidia.com/gpu: 8}, conditions: [{type: Ready, status: "True"}]}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: north-part-0
  labels: &marks {jobset.sigs.k8s.io/jobset-name: north, jobset.sigs.k8s.io/replicatedjob-name: part, jobset.sigs.k8s.io/replicatedjob-replicas: "2", jobset.sigs.k8s.io/global-replicas: "2", jobset.sigs.k8s.io/job-index: "0"}
  annotations: *marks
  ownerReferences: [{apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: north, uid: set-1, controller: true}]
spec:
  parallelism: 1
  completionMode: Indexed
  completions: 1
  template:
    metadata: {labels: *marks, annotations: *marks}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: north-part-1
  labels: &marks {jobset.sigs.k8s.io/jobset-name: north, jobset.sigs.k8s.io/replicatedjob-name: part, jobset.sigs.k8s.io/replicatedjob-replicas: "2", jobset.sigs.k8s.io/global-replicas: "2", jobset.sigs.k8s.io/job-index: "1"}
  annotations: *marks
  ownerReferences: [{apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: north, uid: set-1, controller: true}]
spec:
  parallelism: 1
  completionMode: Indexed
  completions: 1
  template:
    metadata: {labels: *marks, annotations: *marks}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: south-part-0
  labels: &marks {jobset.sigs.k8s.io/jobset-name: south, jobset.sigs.k8s.io/replicatedjob-name: part, jobset.sigs.k8s.io/replicatedjob-replicas: "2", jobset.sigs.k8s.io/global-replicas: "2", jobset.sigs.k8s.io/job-index: "0"}
  annotations: *marks
  ownerReferences: [{apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: south, uid: set-2, controller: true}]
spec:
  parallelism: 1
  completionMode: Indexed
  completions: 1
  template:
    metadata: {labels: *marks, annotations: *marks}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: south-part-1
  labels: &marks {jobset.sigs.k8s.io/jobset-name: south, jobset.sigs.k8s.io/replicatedjob-name: part, jobset.sigs.k8s.io/replicatedjob-replicas: "2", jobset.sigs.k8s.io/global-replicas: "2", jobset.sigs.k8s.io/job-index: "1"}
  annotations: *marks
  ownerReferences: [{apiVersion: jobset.x-k8s.io/v1alpha2, kind: JobSet, name: south, uid: set-2, controller: true}]
spec:
  parallelism: 1
  completionMode: Indexed
  completions: 1
  template:
    metadata: {labels: *marks, annotations: *marks}
    spec: {schedulerName: gpufleet, restartPolicy: Never, containers: [{name: c, image: none, resources: {limits: {nvidia.com/gpu: 8}}}]}
