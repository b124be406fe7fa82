"""Kubernetes objects, as plain JSON, to the model: pods to task groups, and Node objects to nodes."""
