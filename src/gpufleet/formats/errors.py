"""Errors that name a line of a file."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from gpufleet.model.errors import InputError

Fail = Callable[[str], NoReturn]
"""Raises an `InputError` with this message, prefixed by the file and line."""


def at_line(path: Path, line: int) -> Fail:
    def fail(message: str) -> NoReturn:
        raise InputError(f"{path}, line {line}: {message}")

    return fail
