"""Names of hosts, and lists such as `gpu[01-16]`. A `ValueError` carries advice."""

import ipaddress
import re
from contextlib import suppress

import hostlist

from gpufleet.formats.limits import ALWAYS_UNPACKED_BYTES
from gpufleet.formats.limits import MOST_NODES as MOST_NODES

hostlist.MAX_SIZE = MOST_NODES  # its own limit is a tenth of the one that is documented

_GROUP = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"(\d{1,18})-(\d{1,18})")
_LONGEST_NAME = 1_000  # characters, brackets aside
_MOST_NAMES_IN_A_FILE = 3 * MOST_NODES  # a node may be listed in its pool, under its leaf and under a higher switch


class HostCounter:
    """Bounds all the host lists of one file together, since each may be short and still stand for a million names."""

    def __init__(self) -> None:
        self._names = 0

    def add(self, text: str) -> str | None:
        """Returns advice once there are too many. A list that is wrong by itself is left to `expand_hosts`."""
        with suppress(ValueError):
            self._names += _count(text)
        if self._names > _MOST_NAMES_IN_A_FILE:
            return f"the file's host lists name over {_MOST_NAMES_IN_A_FILE:,} hosts. Check the ranges."
        return None


def expand_hosts(text: str) -> list[str]:
    """Every name, in order and once. A list that would be too long is refused before any of it is made."""
    _count(text)
    try:
        return list(hostlist.expand_hostlist(text))
    except (hostlist.BadHostlist, RecursionError) as error:
        raise ValueError(f"Write a host list such as gpu[01-16] ({error})") from None


def _count(text: str) -> int:
    """The number of names, or a `ValueError` if they are too many."""
    groups = iter(_GROUP.findall(text))
    total = characters = 0
    for name in _GROUP.sub("[", text).split(","):
        if len(name) > _LONGEST_NAME:
            raise ValueError(f"A name can have at most {_LONGEST_NAME:,} characters. Separate names by commas")
        names = 1
        for _ in range(name.count("[")):
            names *= sum(map(_span, next(groups, "").split(",")))
        total, characters = total + names, characters + names * len(name)
    if total > MOST_NODES:
        raise ValueError(f"That is over {MOST_NODES:,} names. Check the ranges")
    if characters > ALWAYS_UNPACKED_BYTES:
        raise ValueError(f"Those names would take over {ALWAYS_UNPACKED_BYTES // 2**20} MiB. Check the ranges")
    return total


def _span(part: str) -> int:
    ends = _RANGE.fullmatch(part)
    return max(int(ends[2]) - int(ends[1]) + 1, 1) if ends else 1


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
