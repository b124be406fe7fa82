"""Slurm's accounting records, as `sacct` prints them."""

from gpufleet.formats.trace.importers.sacct.export import EXPORT, KNOWN, is_sacct
from gpufleet.formats.trace.importers.sacct.records import read_exports

__all__ = ["EXPORT", "KNOWN", "is_sacct", "read_exports"]
