"""Recognises each trace file's layout by its content."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from gpufleet.formats.objects import items_of, looks_like_objects, read_objects
from gpufleet.formats.table.cells import Vocabulary, normalise
from gpufleet.formats.table.hints import Hints
from gpufleet.formats.table.reader import Table, is_binary, read_content, table_in, tidy
from gpufleet.formats.table.text import SPACES, Header, find_header, read_text
from gpufleet.formats.table.typed import from_records
from gpufleet.formats.trace.fields import KNOWN, TraceFile, by_headings, check_hints, check_hints_were_used, with_hints
from gpufleet.formats.trace.importers import alibaba, public, sacct
from gpufleet.formats.trace.importers.pods import read_pod_list
from gpufleet.formats.trace.importers.sacct import rows as sacct_rows
from gpufleet.model.errors import InputError

_KNOWN = KNOWN | sacct.KNOWN | alibaba.KNOWN
_TRES = re.compile(rb"(billing|cpu|gres/gpu)=\d")
_OBJECT_KEYS = (b'"items"', b'"metadata"', b'"jobs"', b'"meta"', b'"attempts"')


def recognise(paths: Sequence[Path], hints: Hints, progress: Callable[[float], None] | None = None) -> list[TraceFile]:
    check_hints(hints)
    vocabulary = Vocabulary(_KNOWN | {normalise(heading) for heading in hints.columns.values()})
    listed, alibaba_jobs, alibaba_tasks = list[TraceFile | Table](), [], []
    for done, path in enumerate(paths, 1):
        found = _read(path, read_content(path), vocabulary, hints)
        if isinstance(found, TraceFile):
            listed.append(found)
        elif {*found.cells.columns} >= {*alibaba.JOBS}:
            alibaba_jobs.append(found)
        elif {*found.cells.columns} >= {*alibaba.TASKS}:
            alibaba_tasks.append(found)
        else:
            listed.append(_from_table(found))
        if progress:
            progress(done / len(paths))
    exports = sacct.read_exports([each for each in listed if isinstance(each, Table)])
    files = [next(exports) if isinstance(each, Table) else each for each in listed]
    if alibaba_jobs or alibaba_tasks:
        files += alibaba.read_2020(alibaba_jobs, alibaba_tasks)
    files = [with_hints(jobs, hints) for jobs in files]
    check_hints_were_used(files, hints)
    return files


def _read(path: Path, content: bytes, vocabulary: Vocabulary, hints: Hints) -> Table | TraceFile:
    if is_binary(content):
        return table_in(path, content, vocabulary, hints)
    if looks_like_objects(content):
        return (
            table_in(path, content, vocabulary, hints)
            if _is_json_lines(content)
            else _from_objects(path, content, vocabulary, hints)
        )
    if public.is_swf(content):
        return public.read_swf(path, content, hints)
    names = alibaba.missing_header(content)
    header = Header(names, ",") if names else find_header(content, vocabulary)
    if vocabulary.score(header.names) < 2 and hints.fields:
        header = sacct_rows.named_header(path, content, hints.fields)
        if header.delimiter == SPACES:
            return tidy(path, sacct_rows.split_lined_up(path, content, header), vocabulary, hints)
    elif vocabulary.score(header.names) < 2 and _TRES.search(content, 0, 10_000):
        raise InputError(
            f"{path}: this output of sacct has no header. Name its fields as you did for sacct -o, "
            f"with --fields JobID,User,... Or export it with: {sacct.EXPORT}"
        )
    is_parsable = header.delimiter == "|" and b'"|' not in content[: header.end]
    if is_parsable and sacct.is_sacct([*map(vocabulary.name_of, header.names)]):
        return tidy(path, sacct_rows.split_parsable(path, content, header, vocabulary), vocabulary, hints)
    return tidy(path, read_text(path, content, header), vocabulary, hints)


def _is_json_lines(content: bytes) -> bool:
    first = content[:100_000].lstrip().partition(b"\n")[0].rstrip()
    return first.startswith(b"{") and first.endswith(b"}") and not any(key in first for key in _OBJECT_KEYS)


def _from_objects(path: Path, content: bytes, vocabulary: Vocabulary, hints: Hints) -> Table | TraceFile:
    items = items_of(items_of(read_objects(path, content.decode())), "jobs")
    if not items:
        raise InputError(f"{path}: the list is empty. Export it again, from every namespace or user.")
    first = items[0] if isinstance(items[0], dict) else {}
    if isinstance(first.get("metadata"), dict) and ("kind" in first or "spec" in first):
        return read_pod_list(path, items, hints)
    if "submitted_time" in first and "jobid" in first and ("attempts" in first or "vc" in first):
        return public.read_philly(path, items, hints)
    if "tres" in first and "time" in first:
        return tidy(path, sacct_rows.from_json(path, items), vocabulary, hints, counted_in="job")
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise InputError(f"{path}, item {number}: this is not a JSON object. Write one for each job.")
    return tidy(path, from_records(path, items, [*range(1, len(items) + 1)]), vocabulary, hints, counted_in="item")


def _from_table(table: Table) -> TraceFile | Table:
    """The output of sacct is left as it is, to be read with the trace's other exports."""
    names = {*table.cells.columns}
    if names >= {*alibaba.SPOT}:
        return alibaba.read_spot(table)
    if names >= public.ACME:
        return public.read_acme(table)
    jobs = by_headings(table)
    # A table that counts GPUs in a column of their own is ordinary, whatever else of sacct's it has kept.
    counts_gpus = "gpus" in with_hints(jobs, Hints(columns=(table.hints or Hints()).columns)).read
    return table if sacct.is_sacct(names) and not counts_gpus else jobs
