"""Brings job records, the clusters and the scheduler into agreement."""
