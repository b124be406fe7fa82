"""Kubernetes, as the scheduler of the pods that name us. Start reading at `backend.py`."""

from gpufleet.backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
