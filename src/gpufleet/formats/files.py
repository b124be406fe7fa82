"""Reads files however they were saved."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from gpufleet.formats.limits import ALWAYS_UNPACKED_BYTES, LONGEST_LINE, MOST_BYTES, MOST_EXPANSION
from gpufleet.model.errors import InputError

PathLike = str | os.PathLike[str]

_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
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
        while True:
            check_unpacked_size(path, packed.tell(), stream.tell())
            if not stream.read(_CHUNK):
                break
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
    return as_utf8(data, path).decode()


def as_utf8(data: bytes, path: Path) -> bytes:
    """With `\\n` line ends, from UTF-8, UTF-16 or else Windows-1252. Plain ASCII is not even copied."""
    if data.startswith(_OLD_WORKBOOK):
        raise InputError(f"{path}: this is an old or a locked workbook. Save it as .xlsx with no password, or as CSV.")
    if not data.isascii() or b"\0" in data:
        try:
            text = data.decode(_encoding(data))
        except UnicodeDecodeError:
            text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
        if "\0" in text:
            raise InputError(f"{path}: this is not a text file. Unpack it if it is an archive, or export it as CSV.")
        data = text.replace("\ufeff", "").encode()  # files that were joined each bring a byte-order mark
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.removesuffix(b"\x1a")  # the end-of-file mark of old Windows tools
    if not data or data.isspace():
        raise InputError(f"{path}: the file is empty. Check the path, or export it again.")
    return data


def check_lines(data: bytes, path: Path) -> None:
    start = 0
    while len(data) - start > LONGEST_LINE:
        if (end := data.rfind(b"\n", start, start + LONGEST_LINE + 1)) < 0:
            line = data.count(b"\n", 0, start) + 1
            raise InputError(f"{path}, line {line}: a line can have at most {LONGEST_LINE:,} bytes. Check the file.")
        start = end + 1


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(data) >= 4 and (data[1] == data[3] == 0 or data[0] == data[2] == 0):
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"
