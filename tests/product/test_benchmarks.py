"""A run of the benchmarks takes hours, so no section may lose it the others. Its figures go into the docs."""

import os
import re
import sys
from pathlib import Path

import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import output, publish


@pytest.fixture(autouse=True)
def no_outcomes_yet(monkeypatch):
    for outcomes in ("FAILURES", "MISSES", "SKIPS"):
        monkeypatch.setattr(output, outcomes, [])


def loses_a_worker(data, pool):
    pool.submit(os._exit, 1).result()


def meets_its_target(data, pool):
    output.target("a sum", pool.submit(sum, [1, 2]).result(), "<=", 3)


def test_a_section_that_fails_is_reported_and_the_next_runs(monkeypatch, capsys):
    Path("reference.py").touch()
    monkeypatch.setenv("GPUFLEET_SHARED", ".")
    monkeypatch.setattr(sys, "argv", ["benchmarks"])
    monkeypatch.setattr(benchmarks, "SECTIONS", {"first": loses_a_worker, "second": meets_its_target})
    with pytest.raises(SystemExit) as ended:
        benchmarks.main()
    said = capsys.readouterr().out
    assert ended.value.code
    for words in ("## first\nTraceback", "Section first FAILED after", "Met. a sum: 3", "Section second took"):
        assert words in said
    assert said.endswith("Sections that failed: first\nSections skipped: none\nTargets missed: none\n")


def test_a_run_that_skipped_a_section_does_not_pass(capsys):
    with output.section("servers"):
        raise output.CannotRunError("There are no servers.")
    with pytest.raises(SystemExit) as ended:
        output.finish()
    assert ended.value.code
    assert "There are no servers.\nSection servers SKIPPED" in capsys.readouterr().out


def test_the_docs_have_one_place_for_the_figures_of_each_section():
    places = [name for page in publish.PAGES for name in publish.BLOCK.findall(page.read_text())]
    assert sorted(places) == sorted(benchmarks.SECTIONS)


def test_the_readme_repeats_the_figures_of_the_results():
    rows = [line.split("|") for line in (publish.DOCS / "results/delay.md").read_text().splitlines()]
    measured = {
        (row[2].strip(), *(row[n].strip() for n in (5, 7, 8)))
        for row in rows
        if row[1:2] == [" venus "] and len(row) > 9
    }
    readme = (publish.DOCS.parent / "README.md").read_text().replace("*", "")
    repeated = re.findall(r"\| `(\S+)`[^|]* \| ([\d,]+) \| ([\d,]+) \| ([\d,]+) \|", readme)
    assert repeated
    assert set(repeated) <= measured


def page_with(*names):
    page = Path("page.md")
    page.write_text("".join(f"<!-- bench {name} -->\nold\n<!-- end -->\n" for name in names))
    return page


def test_only_a_section_that_finished_replaces_its_figures(capsys):
    with output.section("failed"):
        raise OSError
    with output.section("skipped"):
        raise output.CannotRunError
    with output.section("ran"):
        output.table("Delays", ["Policy", "Mean"], [["auto", 1234.4]])
        print("A remark.")
        output.target("a count", 1, "<=", 1)
    page, log = page_with("failed", "skipped", "cut-off", "absent", "ran"), capsys.readouterr().out + "## cut-off\n"
    for _ in range(2):
        assert publish.publish(log, [page]) == ["failed", "skipped", "cut-off"]
        assert page.read_text().count("old") == 4
        assert page.read_text().endswith(
            "<!-- bench ran -->\n\n*Delays*\n\n| Policy | Mean |\n| --- | ---: |\n| auto | 1,234 |\n\nA remark.\n\n"
            "- Met. a count: 1 (target: at most 1)\n\n<!-- end -->\n"
        )


def test_misses_show_and_many_met_targets_are_folded_away(capsys):
    with output.section("ran"):
        for bound in range(7):
            output.target("a count", 1, "<=", bound)
    publish.publish(capsys.readouterr().out, [page := page_with("ran")])
    shown, folded = page.read_text().split("<details><summary>The other 6 targets are met.</summary>")
    assert shown == "<!-- bench ran -->\n\n- **Missed. a count: 1 (target: at most 0)**\n\n"
    assert folded.count("- Met. a count") == 6


def test_a_block_that_has_lost_its_end_takes_no_text_with_it():
    Path("page.md").write_text(text := "<!-- bench a -->\nProse.\n<!-- bench b -->\nold\n<!-- end -->\n")
    publish.publish("## a\nnew\nSection a took 1 s\n", [Path("page.md")])
    assert Path("page.md").read_text() == text


def test_times_of_the_uncompiled_build_are_not_published(monkeypatch):
    monkeypatch.setattr(publish, "PAGES", [page := page_with("a", "b")])
    monkeypatch.setattr(sys, "argv", ["publish", "log"])
    log = "Python 3.11.7 on x86_64, 2 cores, {}\n\n## a\nnew\nSection a took 1 s\n"
    Path("log").write_text(log.format("not compiled"))
    with pytest.raises(SystemExit, match="2"):
        publish.main()
    assert "new" not in page.read_text()
    Path("log").write_text(log.format("compiled"))
    publish.main()
    assert "new" in page.read_text()
