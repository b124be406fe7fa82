"""Devices that the scheduler chooses or counts one by one: those of DRA, HAMi's shared GPUs, and MIG slices.

Each kind is translated to `Device` and `Claim`, so that one search serves them all.
"""
