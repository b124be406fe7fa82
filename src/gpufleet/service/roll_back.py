"""`gpufleet roll-back` as a Python call."""

from gpufleet.controller.storage.roll_back import RollBack, roll_back_state
from gpufleet.formats.files import PathLike
from gpufleet.model.errors import InputError
from gpufleet.service.address import published_in
from gpufleet.service.private import state_folder


def roll_back(state: PathLike | None = None) -> RollBack:
    """Give a state folder the database that it had before its last migration, so the earlier release can start."""
    if published_in(folder := state_folder(state)):  # a leader that holds a Lease does not lock the folder
        raise InputError(f"A service is using {folder}. Stop it, and all its replicas.")
    return roll_back_state(folder)
