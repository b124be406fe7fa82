"""What a Slurm job requests, read from its script, its row in the queue and its comments."""
