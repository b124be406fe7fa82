version: 1
clusters:
- name: fleet
  nodes:
  - {count: 1, gpus: 8, gpu_type: any}
