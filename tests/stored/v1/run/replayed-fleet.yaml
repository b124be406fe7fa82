version: 1
clusters:
- name: east
  nodes:
  - {count: 2, gpus: 8, gpu_type: H100, cpus: 192.0, memory: 2048Gi}
- name: lab
  nodes:
  - count: 2
    gpus: 2
    names: [lab1, lab2]
teams:
- {name: vision, quota: 8.0, limit: null, weight: 1.0}
- {name: speech, quota: 12.0, limit: 16.0, weight: 2.0}
