"""The files about one GPU: its description, and profiles of the workloads that share it."""
