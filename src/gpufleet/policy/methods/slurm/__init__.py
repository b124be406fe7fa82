"""Slurm's own scheduling, after its manuals and the source of 22.05. The site's rules come with the fleet."""
