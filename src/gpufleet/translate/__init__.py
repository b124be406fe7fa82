"""Turns what Kubernetes and Slurm say about jobs and nodes into the model, for the backends and the file readers.

Nothing here does I/O. A `ValueError` carries advice for the user.
"""
