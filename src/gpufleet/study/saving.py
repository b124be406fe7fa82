"""The files that a replay or a comparison writes."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output, write_json
from gpufleet.formats.run import RUN_FILES, Run, write_run
from gpufleet.replay.driver import Progress
from gpufleet.report.digest import digest
from gpufleet.report.page import render

REPORT = "report.html"


def run_output(out: PathLike, report: bool, inputs: Iterable[PathLike]) -> Output:
    return _output(out, RUN_FILES, [REPORT], report, inputs)


def comparison_output(
    out: PathLike, policies: Iterable[str], report: bool, inputs: Iterable[PathLike], extra_files: Iterable[str] = ()
) -> Output:
    names, reports = ["comparison.json", *extra_files], [REPORT]
    for policy in policies:
        names += [f"{policy}/{name}" for name in RUN_FILES]
        reports.append(f"{policy}/{REPORT}")
    return _output(out, names, reports, report, inputs)


def _output(out: PathLike, names: list[str], reports: list[str], report: bool, inputs: Iterable[PathLike]) -> Output:
    """Without a new report, an earlier one would contradict the tables beside it."""
    return Output(out, [*names, *reports], inputs) if report else Output(out, names, inputs, obsolete=reports)


def save_run(run: Run, output: Output, report: bool, progress: Progress | None = None) -> None:
    with output.writing() as scratch:
        write_run(run, scratch)
        if report:
            if progress:
                progress(0.5)  # the report takes about as long as the tables
            (scratch / REPORT).write_text(render([digest(run)]), encoding="utf-8")


def save_comparison(
    summary: dict[str, Any],
    runs: Mapping[str, Run],
    output: Output,
    report: bool,
    extra_files: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    with output.writing() as scratch:
        write_json(summary, scratch / "comparison.json")
        for name, text in (extra_files or {}).items():
            (scratch / name).write_text(text, encoding="utf-8")
        digests = []
        for done, (name, run) in enumerate(runs.items(), 1):
            write_run(run, scratch / name)
            if report:
                digests.append(digest(run))
                (scratch / name / REPORT).write_text(render(digests[-1:]), encoding="utf-8")
            if progress:
                progress(done / len(runs))
        if report:
            (scratch / REPORT).write_text(render(digests, summary), encoding="utf-8")
