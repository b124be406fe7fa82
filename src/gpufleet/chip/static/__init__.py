"""Splits of a GPU that are chosen beforehand, and the mechanisms that apply them."""
