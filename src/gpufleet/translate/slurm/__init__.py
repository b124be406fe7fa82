"""Slurm's text to the model: TRES lists to task groups, and node records to nodes."""
