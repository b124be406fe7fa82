"""The scheduling pass. Start reading at `scheduler.py`. Nothing here has a clock, I/O or global randomness."""
