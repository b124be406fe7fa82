"""How long will a job run? Learned from the jobs that have ended, unless the estimator is clairvoyant."""
