"""Trials: changes to the ledger that are rolled back exactly."""

from collections.abc import Callable
from typing import Any

Undo = tuple[Callable[[Any, Any], None], Any, Any]
"""A function and its two arguments."""


class Transaction:
    """Inside a `with` block, each part of the ledger appends to `undo` the call that reverses its change."""

    def __init__(self) -> None:
        self.undo: list[Undo] | None = None
        self._outer: list[list[Undo] | None] = []

    def __enter__(self) -> None:
        self._outer.append(self.undo)
        self.undo = []

    def __exit__(self, *error: object) -> None:
        steps, self.undo = self.undo or [], []  # the rollback is still inside the trial
        for function, first, second in reversed(steps):
            function(first, second)
        self.undo = self._outer.pop()

    def remember(self, owner: object, name: str) -> None:
        """In a trial, restore this attribute afterwards. It must then be replaced, not changed in place."""
        if self.undo is not None:
            self.undo.append((owner.__setattr__, name, getattr(owner, name)))
