"""A run of the benchmarks takes hours, so no section may lose it the others. Its figures go into the docs."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import output, publish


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
    for words in ("## first\nTraceback", "Section first FAILED after", "Met. a sum: 3", "Section second took"):
        assert words in said
    assert said.endswith("Sections that failed: first. Targets missed: none\n")


def test_the_docs_have_one_place_for_the_figures_of_each_section():
    places = [name for page in publish.PAGES for name in publish.BLOCK.findall(page.read_text())]
    assert sorted(places) == sorted(benchmarks.SECTIONS)


def test_only_a_section_that_ran_replaces_its_figures_and_its_misses_show(monkeypatch, capsys):
    monkeypatch.setattr(output, "FAILURES", [])
    monkeypatch.setattr(output, "MISSES", [])
    with output.section("failed"):
        raise OSError
    with output.section("skipped"):
        print("Skipped: no servers.")
    with output.section("ran"):
        output.table("Delays", ["Policy", "Mean"], [["auto", 1234.4]])
        for bound in range(7):
            output.target("a count", 1, "<=", bound)
    page = Path("page.md")
    page.write_text("".join(f"<!-- bench {name} -->\nold\n<!-- end -->\n" for name in ("failed", "skipped", "ran")))
    assert publish.publish(capsys.readouterr().out, [page]) == ["failed", "skipped"]
    assert page.read_text().count("old") == 2
    targets = "- **Missed. a count: 1 (target: at most 0)**\n- The other 6 targets are met."
    assert page.read_text().endswith(f"| auto | 1,234 |\n\n{targets}\n\n<!-- end -->\n")
