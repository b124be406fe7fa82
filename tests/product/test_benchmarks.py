"""A run of the benchmarks takes hours, so no section may lose it the others."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import output


def loses_a_worker(data, pool):
    pool.submit(os._exit, 1).result()


def meets_its_target(data, pool):
    output.target("a sum", pool.submit(sum, [1, 2]).result(), "<=", 3)


def test_a_section_that_fails_is_reported_and_the_next_runs(monkeypatch, capsys):
    Path("reference.py").touch()
    monkeypatch.setenv("GPUFLEET_SHARED", ".")
    monkeypatch.setattr(sys, "argv", ["benchmarks"])
    monkeypatch.setattr(benchmarks, "SECTIONS", {"first": loses_a_worker, "second": meets_its_target})
    monkeypatch.setattr(output, "FAILURES", [])
    with pytest.raises(SystemExit) as ended:
        benchmarks.main()
    said = capsys.readouterr().out
    assert ended.value.code
    for words in ("## first\nTraceback", "Section first FAILED after", "ok   a sum", "Section second took"):
        assert words in said
    assert said.endswith("Sections that failed: first. Targets missed: none\n")
