"""Amounts are integers, so that booking and releasing them is exact."""

from typing import Final

GPU: Final = 1000
"""One whole GPU. Shares are counted in thousandths."""

CPU: Final = 1000
"""One CPU core, also in thousandths."""

GIB: Final = 2**30
"""Memory is counted in bytes."""

UNLIMITED: Final = 2**62
"""The CPUs or memory of a node that states none."""

MINUTE: Final = 60.0
HOUR: Final = 3600.0
DAY: Final = 86400.0
