"""Amounts are integers, so that booking and releasing them is exact."""

GPU = 1000
"""One whole GPU. Shares are counted in thousandths."""

CPU = 1000
"""One CPU core, also in thousandths."""

GIB = 2**30
"""Memory is counted in bytes."""

UNLIMITED = 2**62
"""The CPUs or memory of a node that states none."""

MINUTE = 60.0
HOUR = 3600.0
DAY = 86400.0
