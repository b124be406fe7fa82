"""Ordinary forms of a file change nothing, damaged files get a message, and huge ones a quick one."""

import csv
import gzip
import io
import random
import re
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet import InputError, read_fleet, read_trace
from gpufleet.formats import files
from gpufleet.formats.table import cells

from support.build import write
from support.samples import FLEETS, TRACES

HEADER = ["job_id", "submit_time", "duration", "gpus", "user"]
DATES = ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S"]
DATES += ["%d %b %Y %H:%M:%S", "%Y/%m/%d %H:%M:%S", "%a %b %d %H:%M:%S %Y"]
DURATIONS = [
    str,
    lambda s: f"{s}.0",
    lambda s: f"{s // 3600}:{s // 60 % 60:02}:{s % 60:02}",
    lambda s: f"{s // 86400}-{s // 3600 % 24:02}:{s // 60 % 60:02}:{s % 60:02}",
    lambda s: f"{s // 3600}h {s // 60 % 60}m {s % 60}s",
    lambda s: str(timedelta(seconds=s)),
]
HEADINGS = [str, str.upper, lambda name: name.replace("_", " ").title(), lambda name: f" {name.replace('_', '-')} "]


def some_jobs(draw):
    first = datetime(2026, 9, 20)
    names = ["007", "6214e9", "1.10", *map(str, range(100, 100 + draw.randrange(20)))]
    users = ["zoë", "o'neil", "a, b; c", 'the "boss"', "0042"]
    return [
        [
            name,
            first + timedelta(seconds=number * draw.randrange(99_999)),
            draw.randrange(999_999),
            draw.choice([0.25, 1, 16]),
            draw.choice(users),
        ]
        for number, name in enumerate(names)
    ]


def as_text(draw, jobs):
    delimiter, date, duration = draw.choice(",;\t"), draw.choice(DATES), draw.choice(DURATIONS)
    mark = "," if delimiter != "," and draw.random() < 0.5 else "."
    rows = [
        [job, f"{time:{date}}", duration(took).replace(".", mark), str(gpus).replace(".", mark), user]
        for job, time, took, gpus, user in jobs
    ]
    text, ends = io.StringIO(newline=""), draw.choice(["\n", "\r\n", "\r"])
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=delimiter, lineterminator=ends, quoting=quoting).writerows(dressed(draw, rows))
    data = text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]))
    return gzip.compress(data) if draw.random() < 0.2 else data


def as_workbook(draw, jobs):
    book, data = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes on the next sheet"])
    sheet, took = book.create_sheet("Jobs"), draw.choice([int, lambda seconds: timedelta(seconds=seconds)])
    for row in dressed(draw, [[job, time, took(seconds), *rest] for job, time, seconds, *rest in jobs]):
        sheet.append(row)
    book.save(data)
    return data.getvalue()


def dressed(draw, rows):
    """With a header, and perhaps titles, blank rows and another order of columns."""
    order = draw.sample(range(len(HEADER)), len(HEADER))
    table = [[row[at] for at in order] for row in [[*map(draw.choice(HEADINGS), HEADER)], *rows]]
    for blank in draw.choices([[], [""] * len(HEADER)], k=draw.randrange(3)):
        table.insert(draw.randrange(len(table) + 1), blank)
    return [["GPU jobs, September"], []] * draw.randrange(2) + table


def jobs_in(content):
    Path("jobs").write_bytes(content)
    return read_trace("jobs").jobs


@settings(max_examples=4 * settings().max_examples)
@given(st.integers(0, 2**32))
def test_every_ordinary_form_of_a_trace_reads_alike(seed):
    draw, clean = random.Random(seed), io.StringIO()
    jobs = some_jobs(draw)
    csv.writer(clean).writerows([HEADER, *jobs])
    found = jobs_in(draw.choice([as_text] * 5 + [as_workbook])(draw, jobs))
    assert found.equals(jobs_in(clean.getvalue().encode()))
    assert found["job_id", "user"].rows() == [(job[0], job[-1]) for job in jobs]


ODD = [
    "",
    "-1",
    "0",
    "1e999",
    "9" * 40,
    "NaN",
    "null",
    "[]",
    "{}",
    "true",
    '"',
    '"x"',
    "|",
    ",",
    "\n",
    "[1-",
    "é",
    "²",
    " ",
    "1.5",
    ":",
]


def damaged(draw, text):
    pieces = re.findall(r'"[^"\n]*"|\w+|\s+|.', text)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(pieces))
        pieces[at : at + draw.choice([0, 1, 1, 1, 4])] = [draw.choice(draw.choice([ODD, ODD, pieces]))]
    return "".join(pieces[: draw.choice([None] * 9 + [at])])


@pytest.mark.parametrize(
    "layout", [*(("trace", name) for name in TRACES), *(("fleet", name) for name in FLEETS)], ids=str
)
@given(st.integers(0, 2**32))
def test_a_damaged_file_is_read_or_refused_with_a_message(layout, seed):
    draw, (kind, name) = random.Random(seed), layout
    with suppress(InputError):
        if kind == "fleet":
            read_fleet(write("nodes", damaged(draw, FLEETS[name])))
        else:
            read_trace([write(f"file{number}", damaged(draw, text)) for number, text in enumerate(TRACES[name][0])])


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_trace, "submit_time,duration,gpus\n0,1," + "1" * 2**21, "line 2: a line can have at most"),
        (read_trace, "submit_time,duration,gpus" + ",x" * 3000 + "\n0,1,1", "at most 2,000"),
        (read_trace, "[" * 100_000, "100"),
        (read_fleet, "clusters: " + "[" * 100_000, "100"),
        (read_fleet, "NodeName=n[1-99999999] Gres=gpu:8", "1,000,000"),
        (read_fleet, "NodeName=a[1-9999]b[1-9999] Gres=gpu:8", "1,000,000"),
        (read_fleet, "clusters: [{name: a, nodes: [{count: 99999999, gpus: 8}]}]", "1,?000,?000"),
    ],
    ids=range(7),
)
def test_past_a_limit_the_refusal_states_it(read, content, message):
    with pytest.raises(InputError, match=message):
        read(write("file", content))


def test_size_and_rows_are_limited_also_behind_gzip(monkeypatch):
    Path("jobs").write_bytes(gzip.compress(b"submit_time,duration,gpus\n" + b"0,1,1\n" * 1000))
    monkeypatch.setattr(cells, "MOST_ROWS", 999)
    with pytest.raises(InputError, match="999"):
        read_trace("jobs")
    monkeypatch.setattr(files, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match="unzipped"):
        read_trace("jobs")
