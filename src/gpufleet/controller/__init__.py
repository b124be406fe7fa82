"""Runs the same scheduler as a replay does, on real clusters and the real clock."""
