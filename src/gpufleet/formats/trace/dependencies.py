"""The `depends_on` column of a trace: the jobs that must have ended before a job starts."""

import re
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

import polars as pl

from gpufleet.formats.table import columns
from gpufleet.formats.trace.fields import TraceFile

SEPARATOR = "|"
"""Between the ids, once they have been read."""

_KIND = re.compile(r"(?<![^\s,;|])(after[a-z]*):", re.IGNORECASE)
_WAIT_FOR_THE_END = ("afterok", "afterany", "afternotok")
_ADVICE = "Write the ids of the jobs that must end first, as a|b or afterok:a:b."


def parents_by_job(jobs: pl.DataFrame) -> dict[str, list[str]]:
    """Of the jobs that have any."""
    some = jobs.filter(pl.col("depends_on") != "")
    return {job: text.split(SEPARATOR) for job, text in some.select("job_id", "depends_on").iter_rows()}


def with_checked_dependencies(jobs: pl.DataFrame, files: Sequence[TraceFile]) -> pl.DataFrame:
    """`jobs` has a row for each row of the files. A job may depend on one of another file."""
    written, first_row = [], 0
    for file in files:
        column = file.read.get("depends_on")
        if column and column not in file.origins:
            cells = columns.present(file.table.cells[column].cast(pl.String)).to_frame("text").with_row_index()
            written += [(file, row, first_row + row, text) for row, text in cells.drop_nulls().iter_rows()]
        first_row += len(file.table.cells)
    ids = jobs["job_id"].to_list() if written else []
    known, repeated = set(ids), set(jobs["job_id"].filter(jobs["job_id"].is_duplicated())) if written else set()
    parents: dict[str, list[str]] = {}
    places = {ids[position]: (file, row) for file, row, position, _ in written}

    def refuse(job: str, advice: str) -> NoReturn:
        file, row = places[job]
        file.table.fail(file.read["depends_on"], row, advice)

    for _, _, position, text in written:
        job = ids[position]
        try:
            parents[job] = _ids_in(text, known)
        except ValueError as advice:
            refuse(job, str(advice))
        if unclear := next((each for each in (job, *parents[job]) if each in repeated), None):
            refuse(job, f"Several jobs have the id '{unclear:.60}'. Make the ids unique.")
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        job, *rest = reversed(error.args[1])
        refuse(job, f"Job {job} would wait for itself, through {' -> '.join(rest):.200}. Remove one dependency.")
    texts = {job: SEPARATOR.join(each) for job, each in parents.items()}
    of_slurm = pl.when(pl.col("slurm_components") != "").then("depends_on").otherwise(pl.lit(""))
    return jobs.with_columns(depends_on=pl.col("job_id").replace_strict(texts, default=of_slurm))


def _ids_in(text: str, known: Collection[str]) -> list[str]:
    if text in known and SEPARATOR not in text:
        return [text]
    if kind := next((kind for kind in _KIND.findall(text) if kind.casefold() not in _WAIT_FOR_THE_END), None):
        raise ValueError(f"A replay has no dependency of the kind '{kind}'. {_ADVICE}")
    ids = []
    for part in map(str.strip, re.split(r"[,;|]", _KIND.sub("|", text))):
        # Brackets and quotes come from a list in JSON, and `.0` from a spreadsheet that took the id for a number.
        for word in [part] if part in known else re.findall(r"[^\s:\[\]'\"]+", part):
            name = next((each for each in (word, word.removesuffix(".0"), f"{word}.0") if each in known), None)
            if name is None:
                raise ValueError(f"No job has the id '{word:.60}'. Add that job, or remove the dependency. {_ADVICE}")
            ids.append(name)
    return list(dict.fromkeys(ids))
