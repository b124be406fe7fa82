"""Reads files however they were saved, and writes them whole or not at all."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gpufleet.model.errors import InputError

PathLike = str | os.PathLike[str]


def read_bytes(path: Path) -> bytes:
    """The content, unzipped if it is gzip."""
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None


def decode(data: bytes, path: Path) -> str:
    """Text with `\\n` line ends, from UTF-8, UTF-16 or else Windows-1252."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path}: this is not a text file. Export it as CSV.")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.removesuffix("\x1a")  # the end-of-file mark of old Windows tools
    if not text or text.isspace():
        raise InputError(f"{path}: the file is empty. Check the path, or export it again.")
    return text


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(data) >= 4 and (data[1] == data[3] == 0 or data[0] == data[2] == 0):
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def staged(folder: Path, keep: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `folder` once the block has succeeded.

    Nothing moves if that would replace one of `keep`, the inputs of the command.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
            yield Path(scratch)
            moves = {file: folder / file.relative_to(scratch) for file in Path(scratch).rglob("*") if file.is_file()}
            inputs = {path.resolve() for path in keep}
            for target in moves.values():
                if target.resolve() in inputs or target.is_dir():
                    raise InputError(f"{target}: writing the results would replace this. Choose another --out.")
                target.parent.mkdir(parents=True, exist_ok=True)
            for file, target in moves.items():
                file.replace(target)
    except OSError as error:
        raise InputError(f"{folder}: cannot write there ({error.strerror or error}). Choose another --out.") from None
