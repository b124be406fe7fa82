"""The site's rules: which waiting jobs Slurm would not start now, and on which nodes."""
