version: 1
clusters:
  - name: east
    nodes:
      - {count: 2, gpus: 8, gpu_type: H100, cpus: 192, memory: 2Ti}
  - name: lab
    nodes:
      - {names: "lab[1-2]", gpus: 2}
teams:
  - {name: vision, quota: 8}
  - {name: speech, quota: 12, limit: 16, weight: 2}
