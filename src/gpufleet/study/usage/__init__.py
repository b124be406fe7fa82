"""Who used the GPUs, how long they waited, and what it cost."""

from gpufleet.study.usage.call import usage

__all__ = ["usage"]
