"""Talking to clusters through their backends."""
