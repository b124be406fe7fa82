"""Long commands show their progress on a terminal, and nowhere else."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

import gpufleet

from support.build import command, write

pty = pytest.importorskip("pty")

FLEET = "clusters: [{name: a, nodes: [{count: 2, gpus: 8}], slurm: {}}]\nclouds: [{name: c, price_per_gpu_hour: 2}]"
REPLAY = "jobs.csv --fleet fleet.yaml --policy fifo"
TIME_LEFT, TIME_SO_FAR = r"\d+% +about \d+:\d\d:\d\d left", r"\d+:\d\d:\d\d so far"


@pytest.fixture(autouse=True)
def _inputs(_in_scratch_folder):
    gpufleet.generate("jobs.csv", jobs=100, gpus=16, load=0.5)
    write("fleet.yaml", FLEET)
    write("one.csv", "job_id,submit_time,duration,gpus\none,0,600,8")


def on_a_terminal(capsys, monkeypatch, line):
    """The command's result, and what a terminal on its standard error got."""
    from rich.progress import Progress

    def read(screen):
        pieces = []
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
            while piece := file.read(2**16):
                pieces.append(piece)
        return re.sub(r"\x1b\[[\d;]*m", "", b"".join(pieces).decode())

    screen, terminal = pty.openpty()
    update = Progress.update
    with ThreadPoolExecutor() as pool:
        shown = pool.submit(read, screen)
        with monkeypatch.context() as patch, os.fdopen(terminal, "w", encoding="utf-8") as stderr:
            patch.setenv("TERM", "xterm")
            patch.setattr(sys, "stderr", stderr)
            # These commands end before the bar would be drawn again by the clock.
            patch.setattr(Progress, "update", lambda *given, **named: update(*given, **named, refresh=True))
            result = command(capsys, line)
        return result, shown.result()


@pytest.mark.parametrize(
    ("line", "title", "times"),
    [
        (f"simulate {REPLAY} --no-report", "Replaying", TIME_LEFT),
        (f"compare {REPLAY} --no-report", "Replaying", TIME_LEFT),
        (f"simulate {REPLAY}", "Writing", TIME_LEFT),
        (f"compare {REPLAY} --policy greedy --no-report", "Writing", TIME_LEFT),
        (f"sweep {REPLAY}", "Replaying", TIME_LEFT),
        (f"plan {REPLAY} --goal mean_delay=1h --repeats 1", "Planning", TIME_LEFT),
        (f"what-if {REPLAY} --change PriorityWeightAge=5 --repeats 1", "Replaying", TIME_LEFT),
        ("pack jobs.csv --fleet 64x8 --policy best-fit --no-report", "Packing", TIME_LEFT),
        ("optimum one.csv --fleet fleet.yaml --time-limit 600", "Solving", r"at most 0:\d\d:\d\d left"),
        ("inspect jobs.csv", "Reading", TIME_SO_FAR),
        ("inspect jobs.csv one.csv", "Reading", TIME_LEFT),
        ("generate --jobs 5 --out more.csv", "Generating", TIME_LEFT),
        ("partition train serve --no-report", "Partitioning", TIME_SO_FAR),
    ],
    ids=lambda each: each.split()[0] if " " in each and "\\" not in each else "",
)
def test_a_terminal_gets_a_bar_and_the_json_stays_clean(capsys, monkeypatch, line, title, times):
    result, shown = on_a_terminal(capsys, monkeypatch, f"{line} --json")
    assert re.search(f"{title} [^\r\n]*{times}", shown)
    assert (result.code, type(result.json)) == (0, dict)


def test_a_table_that_is_written_in_parts_is_the_same_and_each_part_is_counted(monkeypatch):
    monkeypatch.setattr("gpufleet.formats.table.reader._ROWS_AT_ONCE", 40)
    gpufleet.generate("parts.csv", jobs=100, gpus=16, load=0.5, progress=(shares := []).append)
    assert Path("parts.csv").read_bytes() == Path("jobs.csv").read_bytes()
    assert shares == pytest.approx([0.75, 0.85, 0.95])


def test_a_file_gets_no_bar_even_where_colours_are_forced(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert command(capsys, "simulate jobs.csv --fleet 8x8 --policy fifo --no-report").err == ""
