"""A GPU as chiplets, the workloads that run on it, and what they ask of its SMs and its memory."""
