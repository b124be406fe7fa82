"""Reads files however they were saved."""

import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import charset_normalizer

from gpufleet.formats.limits import ALWAYS_UNPACKED_BYTES, LONGEST_LINE, MOST_BYTES, MOST_EXPANSION, MOST_ROWS
from gpufleet.model.errors import InputError

PathLike = str | os.PathLike[str]

_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_CODE_FENCE = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)  # around text that was copied from Markdown
_INDENTED_JSON = re.compile(rb"[\s\0\xbb\xbf\xef\xfe\xff]*[{\[][\r\0 ]*\n")  # after any byte-order mark
_TITLE_LINES = 1000  # more than can stand above a table's first row
_CHUNK = 2**20
_reads: ContextVar[list[str] | None] = ContextVar("reads", default=None)


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


@contextmanager
def recording_reads() -> Iterator[list[str]]:
    """Yields the absolute paths of the files that are read in the block, also of those that other files name."""
    token = _reads.set(paths := list[str]())
    try:
        yield paths
    finally:
        _reads.reset(token)


def read_bytes(path: Path) -> bytes:
    """The content, unzipped if it is gzip."""
    if (paths := _reads.get()) is not None:
        paths.append(str(path.absolute()))
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            if size > MOST_BYTES:
                raise _too_large(path)
            data = file.read() if size else _read_pipe(file, path)
        return _gunzip(data, path) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None


def _read_pipe(stream: io.BufferedIOBase, path: Path) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(_CHUNK):
        if content.write(chunk) and content.tell() > MOST_BYTES:
            raise _too_large(path)
    return content.getvalue()


def _gunzip(data: bytes, path: Path) -> bytes:
    """A large content is measured before it is kept, so that a refusal takes little memory."""
    packed = io.BytesIO(data)
    with gzip.GzipFile(fileobj=packed) as stream:
        start = stream.read(ALWAYS_UNPACKED_BYTES)
        lines, has_rows = start.count(b"\n"), not _INDENTED_JSON.match(start)
        while True:
            check_unpacked_size(path, packed.tell(), stream.tell())
            if not (chunk := stream.read(_CHUNK)):
                break
            lines += chunk.count(b"\n")
            if has_rows and lines > MOST_ROWS + _TITLE_LINES:
                raise InputError(f"{path}: a table can have at most {MOST_ROWS:,} rows. Export a part of it.")
        if (size := stream.tell()) == len(start):
            return start
        stream.seek(0)
        return stream.read(size)


def check_unpacked_size(path: Path, packed: int, unpacked: int) -> None:
    """For every compressed format. Real tables stay far below the ratio, so a small file cannot take much memory."""
    if unpacked > MOST_BYTES:
        raise _too_large(path)
    if unpacked > max(ALWAYS_UNPACKED_BYTES, packed * MOST_EXPANSION):
        raise InputError(
            f"{path}: it expands to over {MOST_EXPANSION} times its size. A compressed file can expand that much, "
            f"and hold at most {MOST_BYTES // 2**30} GiB, unzipped. Check the file, or give it as plain text."
        )


def _too_large(path: Path) -> InputError:
    return InputError(f"{path}: a file can hold at most {MOST_BYTES // 2**30} GiB, unzipped. Split it into several.")


def decode(data: bytes, path: Path) -> str:
    """Text with `\\n` line ends, from UTF-8, UTF-16 or Windows-1252."""
    if data.startswith(_OLD_WORKBOOK):
        raise InputError(f"{path}: this is an old or a locked workbook. Save it as .xlsx with no password, or as CSV.")
    # Left to rank them all, the library takes short Windows-1252 for UTF-16, and UTF-8 for Windows-1252.
    encodings = ["utf_16", "utf_16_le", "utf_16_be"] if 10 * data.count(0) > len(data) else ["utf_8", "cp1252"]
    matches = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=math.inf)
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{path}: this is not a text file, or it has NUL bytes. Unpack it if it is an archive, or export it as CSV."
        )
    # Files that were joined each bring a byte-order mark, and old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1]
    if not text or text.isspace():
        raise InputError(f"{path}: the file is empty. Check the path, or export it again.")
    return text


def check_lines(data: bytes, path: Path) -> None:
    start = 0
    while len(data) - start > LONGEST_LINE:
        if (end := data.rfind(b"\n", start, start + LONGEST_LINE + 1)) < 0:
            line = data.count(b"\n", 0, start) + 1
            raise InputError(f"{path}, line {line}: a line can have at most {LONGEST_LINE:,} bytes. Check the file.")
        start = end + 1
