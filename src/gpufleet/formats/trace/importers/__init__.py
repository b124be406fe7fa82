"""The traces of other systems: Slurm, Kubernetes and the public data sets."""
