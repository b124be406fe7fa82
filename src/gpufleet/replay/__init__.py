"""The driver that replays a trace. It owns the clock and the true durations, and makes no decisions."""
