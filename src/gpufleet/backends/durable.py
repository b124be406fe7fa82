"""Small JSON files that are whole, and on the disk, once they can be seen."""

import json
import os
from pathlib import Path
from typing import Any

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
    path.with_suffix(".partial").write_bytes(b" " * _RESERVED)


def write(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"version": VERSION, "content": content}).encode())


def write_bytes(path: Path, content: bytes) -> None:
    """The folders are flushed too: after a power cut, a command that began must not look as if it had not."""
    partial = path.with_suffix(".partial")
    with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(content)
        file.truncate()  # only now, or the reserved space would be given up
        os.fsync(file.fileno())
    partial.replace(path)
    for folder in path.parents[:2]:
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
