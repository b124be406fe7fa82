"""The partitioner that decides as workloads run, its baselines, and the simulator that they run on."""
