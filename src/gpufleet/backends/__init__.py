"""Kubernetes, Slurm and this machine: each reports its nodes and jobs, and carries out orders."""
