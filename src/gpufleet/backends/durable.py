"""Small JSON files that are whole, and on the disk, once they can be seen."""

import json
from pathlib import Path
from typing import Any

from gpufleet.formats import atomic
from gpufleet.model.errors import InputError

VERSION = 1
_RESERVED = 512


def read(path: Path) -> Any:
    """None if there is no such file."""
    try:
        stored = json.loads(path.read_bytes())
        is_newer, content = stored["version"] > VERSION, stored["content"]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path}: this record of a job is damaged. Restore it, or remove it.") from None
    if is_newer:
        raise InputError(f"{path}: a later gpufleet wrote this. Upgrade.")
    return content


def reserve(path: Path) -> None:
    """Set space aside, so that a later `write` of a small record succeeds on a full disk."""
    atomic.reserve(path, _RESERVED)


def write(path: Path, content: dict[str, Any]) -> None:
    atomic.write_private(path, json.dumps({"version": VERSION, "content": content}).encode())
