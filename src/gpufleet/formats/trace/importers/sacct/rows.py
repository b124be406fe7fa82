"""Cuts the output of `sacct -P` and `sacct --json` into cells."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from gpufleet.formats.objects import read_each
from gpufleet.formats.table.cells import Grid, Vocabulary, text_schema
from gpufleet.formats.table.text import SPACES, Header, count_lines
from gpufleet.formats.table.typed import from_records
from gpufleet.formats.trace.importers.sacct.export import EXPORT
from gpufleet.model.errors import InputError

_SAMPLE_BYTES, _SAMPLE_LINES = 100_000, 50

# sacct escapes nothing, so what users wrote can hold bars and line ends. The other fields' shapes say where it lies.
_FREE = ["job_name", "comment", "admin_comment", "system_comment", "constraints", "submit_line", "work_dir", "extra"]
_FREE += ["licenses", "std_out", "std_err", "std_in"]
_SHAPES = {
    **dict.fromkeys(["job_id", "job_id_raw"], r"\d[^|\s]*"),
    **dict.fromkeys(["submit", "eligible", "start", "end"], r"[^|\n]*\d[^|\n]*|None|Unknown|"),
    **dict.fromkeys(["elapsed", "elapsed_raw", "nnodes", "ncpus", "alloc_cpus", "uid", "gid"], r"[\d:.KM-]*"),
    **dict.fromkeys(["suspended", "system_cpu", "cpu_time", "cputime", "exit_code"], r"[\d:.-]*:[\d.]+|"),
    **dict.fromkeys(["req_tres", "alloc_tres"], r"[^|\s]*=[^|\s]*|"),
    "time_limit": r"[\w:+-]*",
    "state": r"[A-Z_]*(?: by \d+)?",
}


def named_header(path: Path, data: bytes, fields: str) -> Header:
    """For the output of `sacct -n`, whose `fields` are those of its option `-o`."""
    names = [name.partition("%")[0] for name in re.split(r"[\s,|]+", fields) if name]
    lines = [line for line in data[:_SAMPLE_BYTES].split(b"\n") if line.strip()][:_SAMPLE_LINES]
    delimiter = max("|\t;", key=lambda each: lines[0].count(each.encode()))
    cells = Counter(line.count(delimiter.encode()) + 1 for line in lines).most_common(1)[0][0]
    if cells == 1:
        return Header(names, SPACES)
    if cells == len(names) + 1 and lines[0].endswith(delimiter.encode()):  # as with -p
        return Header([*names, ""], delimiter)
    if cells != len(names) and not any(line.count(delimiter.encode()) == len(names) - 1 for line in lines):
        raise InputError(
            f"{path}: its rows have {cells} cells, but --fields names {len(names)}. Give sacct's own list."
        )
    return Header(names, delimiter)


def split_lined_up(path: Path, data: bytes, header: Header) -> Grid:
    """With no header there are no dashes to give the widths, so a column ends where every line has a space."""
    count_lines(path, data, header)
    lines = pl.Series("text", [data.decode()]).str.split("\n").explode().to_frame().with_row_index("line", 1)
    lines = lines.filter(pl.col("text").str.contains(r"\S"))
    used = 0
    for mask in lines["text"].str.replace_all(r"\S", "1").str.replace_all(r"\s", "0").str.reverse().unique():
        used |= int(mask, 2)
    spans = [found.span() for found in re.finditer("1+", f"{used:b}"[::-1])]
    if len(spans) != len(header.names):
        raise InputError(
            f"{path}: its text lines up in {len(spans)} columns, but --fields names {len(header.names)}. "
            f"Export it with: {EXPORT}"
        )
    cells = lines.select(pl.col("text").str.slice(a, b - a).alias(str(n)) for n, (a, b) in enumerate(spans))
    return Grid(header.names, cells, lines["line"].cast(pl.Int64))


def split_parsable(path: Path, data: bytes, header: Header, vocabulary: Vocabulary) -> Grid:
    count_lines(path, data, header)
    names, width = [vocabulary.name_of(name) for name in header.names], len(header.names)
    text = pl.Series([data[header.end :].decode()]).str.split("\n").explode()
    lines = pl.DataFrame({"text": text}).with_row_index("line", header.line + 1)
    title = "|".join(header.names)
    lines = lines.filter(pl.col("text").str.contains(r"\S"), pl.col("text") != title)
    is_whole = pl.col("text").str.count_matches("|", literal=True) == width - 1
    whole, odd = lines.filter(is_whole), lines.filter(~is_whole)
    cells = whole.select(
        "line", pl.col("text").str.split_exact("|", width - 1).struct.rename_fields([*text_schema(width)])
    )
    cells = cells.unnest("text")
    if len(odd):
        cells = pl.concat([cells, _split_by_shape(path, _join_broken_rows(odd, names), names)]).sort("line")
    return Grid(header.names, cells.drop("line"), cells["line"].cast(pl.Int64))


def _join_broken_rows(lines: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """A row with too few cells goes on in the next line. So may a last cell, whose rest is then of no use."""
    rows: list[list[Any]] = []
    bars = len(names)
    for line, text in lines.iter_rows():
        if bars < len(names) - 1:
            rows[-1][1].append(text)
            bars += text.count("|")
        elif names[-1] not in _FREE or re.match(r"\d[^|\s]*\||.*\|.*\|", text):
            rows.append([line, [text]])
            bars = text.count("|")
    return pl.DataFrame([(line, "\n".join(parts)) for line, parts in rows], lines.schema, orient="row")


def _split_by_shape(path: Path, rows: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    free = {name.replace("_", "") for name in _FREE}
    shapes = [r"(?s:.*?)" if name.replace("_", "") in free else _SHAPES.get(name, r"[^|\n]*") for name in names]
    # Between two free fields, a bar goes to the one that is likelier to have it.
    if likeliest := next((name for name in ("submit_line", "job_name") if name in names), None):
        shapes[names.index(likeliest)] = r"(?s:.*)" if "comment" not in names else r"(?s:.*?)"
    cells = rows["text"].str.extract_groups("^" + r"\|".join(f"({shape})" for shape in shapes) + "$")
    cells = cells.struct.rename_fields([*text_schema(len(names))])
    if (unread := cells.struct[0].is_null()).any():
        line = rows["line"].filter(unread)[0]
        raise InputError(f"{path}, line {line}: this is no whole row of sacct. Remove it, or export with: {EXPORT}")
    return rows.select("line").hstack(cells.struct.unnest())


def from_json(path: Path, jobs: Sequence[Any]) -> Grid:
    return from_records(path, read_each(path, jobs, "a job of sacct --json", _record), [*range(1, len(jobs) + 1)])


def _record(job: Mapping[str, Any]) -> dict[str, object]:
    time, array, het = job["time"], job.get("array") or {}, job.get("het") or {}
    job_id = job["job_id"]
    if _number(array.get("job_id")):
        task = _number(array.get("task_id"), zero=True)
        job_id = f"{array['job_id']}_{task if task is not None else [array.get('task') or '']}".replace("'", "")
    elif _number(het.get("job_id")):
        job_id = f"{het['job_id']}+{_number(het.get('job_offset'), zero=True)}"
    return {
        "job_id": job_id,
        **{name: job.get(name) for name in ("user", "account", "cluster", "partition", "qos", "submit_line")},
        "job_name": job.get("name"),
        "node_list": job.get("nodes"),
        "admin_comment": (job.get("comment") or {}).get("administrator"),
        "submit": _number(time["submission"]),
        **{name: _number(time.get(name)) for name in ("eligible", "start", "end")},
        "elapsed_raw": _number(time["elapsed"], zero=True),
        "timelimit_raw": _number(time.get("limit")),
        "req_tres": _tres(job["tres"].get("requested")),
        "alloc_tres": _tres(job["tres"].get("allocated")),
    }


def _number(value: Any, zero: bool = False) -> int | None:
    """From 23.02 a number may be an object. Earlier, the two largest of 32 bits mean none and no limit."""
    if isinstance(value, dict):
        value = value["number"] if value.get("set") and not value.get("infinite") else None
    number = None if value is None else int(value)
    return number if number is not None and (not zero) <= number < 2**32 - 2 else None


def _tres(amounts: Sequence[Mapping[str, Any]] | None) -> str:
    named = (("/".join(filter(None, (each["type"], each.get("name")))), each.get("count")) for each in amounts or ())
    return ",".join(f"{name}={count}" for name, count in named if count)
