"""Tables in text, workbooks, Parquet and JSON Lines, and the values in their columns."""

from gpufleet.formats.table.cells import normalise
from gpufleet.formats.table.reader import Table, read_table, unguarded, write_table

__all__ = ["Table", "normalise", "read_table", "unguarded", "write_table"]
