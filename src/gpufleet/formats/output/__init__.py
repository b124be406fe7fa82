"""Writing files for users: whole or not at all, and only in place of gpufleet's own earlier output."""

from gpufleet.formats.output.writer import Output, append_line, write_json

__all__ = ["Output", "append_line", "write_json"]
