"""The rules of Slurm sites: which apply to a job, and how much of each limit is in use."""
