"""A site's rules, from and to Slurm's own keys and values."""
