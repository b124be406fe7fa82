"""One type of GPU goes by several names."""

import re
from functools import lru_cache

_SEPARATORS = re.compile(r"[ _-]+")
_VENDOR = re.compile(r"^(?:(?:nvidia|tesla|geforce|amd|instinct)-)+(?=.)")


@lru_cache(maxsize=4096)
def gpu_type_key(name: str) -> str:
    """Equal for the names of one type, such as `T4`, `Tesla T4` and `nvidia-tesla-t4`."""
    return _VENDOR.sub("", _SEPARATORS.sub("-", name.strip().casefold()))
