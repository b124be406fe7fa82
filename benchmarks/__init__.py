"""Reruns the figures of docs/results.md. Start it with `make bench`."""
