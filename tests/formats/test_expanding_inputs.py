"""A small file that stands for a huge one is refused in bounded memory."""

import gzip
import io
import signal
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import openpyxl
import polars as pl
import psutil
import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from gpufleet import read_trace
from gpufleet.formats.files import read_bytes

from support.forked import Forked, print_refusal

MOST_MIB = 400
SHARED_STRINGS_TYPE = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/>'.encode()
HEADER = ["submit_time", "duration", "gpus", "name"]


def gzip_members(start, piece, mebibytes):
    return gzip.compress(start) + gzip.compress(piece * (2**24 // len(piece))) * (mebibytes // 16)


def gzip_at_a_modest_ratio(start, line, mebibytes):
    lines = b"".join(line * 200 + line.replace(b"0", b"%d" % (n**3 % 999_999_937)) for n in range(2**24 // 1200))
    return gzip.compress(start) + gzip.compress(lines, 6) * (mebibytes // 16)


def workbook(rows, count, shared_text="x"):
    """An ordinary workbook, with `rows` repeated `count` times under its header."""
    book, plain, packed = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    book.active.append(HEADER)
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        strings = f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{shared_text}</t></si></sst>'
        target.writestr("xl/sharedStrings.xml", strings)
        for name in source.namelist():
            before, mark, after = source.read(name).partition(b"</sheetData>")
            with target.open(name, "w") as part:
                part.write(before.replace(b"</Types>", SHARED_STRINGS_TYPE + b"</Types>"))
                for _ in range(count if mark else 0):
                    part.write(rows)
                part.write(mark + after)
    return packed.getvalue()


def parquet(names):
    data = io.BytesIO()
    pl.select(submit_time=0, duration=1, gpus=1, name=names).write_parquet(data)
    return data.getvalue()


def aliases(first, use="[{0}, {0}, {0}, {0}]"):
    return (f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {use.format(f'*a{n}')}\n" for n in range(20))).encode()


POOLS = b"  - {gpus: 8, names: 'n[1-99999]'}\n" * 100
CASES = {
    "gzip": ("trace", lambda: gzip_members(b"submit_time,duration,gpus\n", b"0,1,1\n", 3072), "unzipped"),
    "gzip-rows": ("trace", lambda: gzip_at_a_modest_ratio(b"submit_time,duration,gpus\n", b"0,1,1\n", 512), "rows"),
    "gzip-fleet": ("fleet", lambda: gzip_members(b"clusters:\n", b"# x\n", 1024), "unzipped"),
    "gzip-yaml-values": ("fleet", lambda: gzip_members(b"clusters:\n", b"- a\n", 32), "2,000,000 values"),
    "xlsx-parts": ("trace", lambda: workbook(b'<row><c t="str"><v>%s</v></c></row>' % (b"x" * 2**22), 120), "expands"),
    "xlsx-blank-cells": ("trace", lambda: workbook(b'<row><c r="BXX1"><v>1</v></c></row>', 200_000), "expands"),
    "xlsx-shared-text": (
        "trace",
        lambda: workbook(b'<row><c t="s"><v>0</v></c></row>', 90_000, "x" * 30_000),
        "expands",
    ),
    "parquet-pages": ("trace", lambda: parquet(pl.format("{}" + "x" * 2**20, pl.int_range(200))), "expands"),
    "parquet-rows": ("trace", lambda: parquet(pl.repeat(None, 15_000_000, dtype=pl.Int8)), "expands"),
    "parquet-dictionary": ("trace", lambda: parquet(pl.repeat("x" * 20_000, 100_000, dtype=pl.Categorical)), "expands"),
    "parquet-repeated-text": ("trace", lambda: parquet(pl.repeat("x" * 20_000, 100_000)), "expands"),
    "aliases-in-a-fleet": ("fleet", lambda: aliases("x"), "aliases"),
    "aliases-in-a-trace": ("trace", lambda: b"apiVersion: v1\n" + aliases("x"), "aliases"),
    "merges-in-a-manifest": ("manifest", lambda: aliases("{k: v}", "{{<<: [{0}, {0}, {0}, {0}]}}"), "aliases"),
    "aliases-of-long-text": ("manifest", lambda: aliases("x" * 100_000), "64 MiB"),
    "host-lists": (
        "fleet",
        lambda: b"clusters:\n- name: a\n  nodes:\n" + POOLS,
        "hosts",
    ),
    "long-host-names": ("fleet", lambda: b"NodeName=%s[1-99999] Gres=gpu:8\n" % (b"n" * 900) * 9, "64 MiB"),
}


@pytest.mark.parametrize("case", CASES)
def test_an_expanding_file_is_refused_in_bounded_memory(case):
    reader, content, message = CASES[case]
    name = "nodes.conf" if case == "long-host-names" else "file.yaml"
    assert Path(name).write_bytes(content()) < 2**23
    reading = Forked("refusal", print_refusal, reader, name)
    try:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(reading.pid)
            while reading.poll() is None:
                assert process.memory_info().rss < MOST_MIB * 2**20
                assert process.cpu_times().user < 60, "it never ends"
                time.sleep(0.005)
    except AssertionError:
        reading.send_signal(signal.SIGKILL)  # before it exhausts the machine
        raise
    assert reading.wait(60) == 0
    assert message in Path("refusal").read_text()


def test_a_large_gzip_file_at_an_ordinary_ratio_is_read_whole():
    rows = "".join(f"{n},1,1,{(f'{n * 7919:x}' * 200)[:900]}\n" for n in range(80_000))
    assert len(rows) > 64 * 2**20
    Path("jobs.gz").write_bytes(gzip.compress(f"submit_time,duration,gpus,note\n{rows}".encode(), 1))
    assert read_trace("jobs.gz").jobs["submit_time"].to_list() == list(range(80_000))


def test_the_lines_of_indented_json_are_not_rows():
    Path("pods.gz").write_bytes(gzip_at_a_modest_ratio(b"[\n", b"  0, \n", 128))
    assert read_bytes(Path("pods.gz")).count(b"\n") > 21_000_000
