"""Talks to the API server: requests, informers and Events."""
