import gzip
import json
from pathlib import Path

import openpyxl
import polars as pl
import pytest

from gpufleet import InputError, read_trace, simulate
from gpufleet.formats.quantities import parse_bytes, parse_seconds
from gpufleet.model.units import GIB

from support.build import column, fleet_of, write

CLEAN = """job_id,submit_time,duration,gpus,user,name,memory
007,2026-09-03 08:00:00,1200.5,8,zoë,train,64Gi
6214e9,2026-09-13 09:30:10,86400,0.5,bob,eval,4Gi
"""
HEADER = "job_id,submit_time,duration,gpus\n"


def jobs_in(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(name).jobs.drop("stem").to_dicts()


def test_a_clean_trace():
    first, second = jobs_in(CLEAN)
    assert (first["job_id"], first["duration"], first["gpus"], first["memory"]) == ("007", 1200.5, 8000, 64 * GIB)
    assert (second["job_id"], second["gpus"], second["user"]) == ("6214e9", 500, "bob")
    assert second["submit_time"] - first["submit_time"] == 10 * 86400 + 5410


SAVED_OTHERWISE = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".5", ",5").replace("86400", "86.400"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "title and blank rows": "Jobs of September\n\n" + CLEAN.replace("\n", "\n\n") + ",,,,,,\n",
    "header repeated": CLEAN + CLEAN.splitlines()[0],
    "header spelt freely": CLEAN.replace("job_id,submit_time,duration,gpus", "Job ID,SubmitTime,Duration (s),GPUs"),
    "trailing commas": CLEAN.replace("Gi\n", "Gi,\n"),
    "iso dates with zones": CLEAN.replace(" 08:00:00", "T10:00:00+02:00").replace(" 09:30:10", "T09:30:10Z"),
    "day first": CLEAN.replace("2026-09-03", "03/09/2026").replace("2026-09-13", "13/09/2026"),
    "month first": CLEAN.replace("2026-09-03 08:00:00", "9/3/2026 8:00 AM").replace("2026-09-13", "9/13/2026"),
    "totals": CLEAN + "Total,,87600.5,8.5,,,\n",
    "subtotals": CLEAN.replace("64Gi\n", "64Gi\nSubtotal,,1200.5,8,,,\n") + ",Grand total:,,9,,,\n",
    "units": CLEAN.replace("memory\n", "memory\n,UTC,[ms],-,,,(MiB)\n")
    .replace("1200.5", "1200500")
    .replace("86400", "86400000")
    .replace("64Gi", "65536")
    .replace(",4Gi", ",4096"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "single quotes": "\n".join("'" + line.replace(",", "','") + "'" for line in CLEAN.splitlines()),
    "a comma in a heading": CLEAN.replace(",", ";").replace("memory", "memory;cost, net"),
    "dates in words": CLEAN.replace("2026-09-03 08:00:00", '"Thursday, Sept 3rd, 2026 at 8 AM"').replace(
        "2026-09-13 09:30:10", "13-Sep-26 11:30:10 GMT+2"
    ),
    "durations with units": CLEAN.replace("1200.5", "20m 0.5s").replace("86400", "1-00:00:00"),
}


@pytest.mark.parametrize("form", SAVED_OTHERWISE)
def test_files_as_people_save_them_read_alike(form):
    assert jobs_in(SAVED_OTHERWISE[form]) == jobs_in(CLEAN)


def test_parquet_and_json_lines_read_alike():
    typed = pl.read_csv(CLEAN.encode(), schema_overrides={"job_id": pl.String}, try_parse_dates=True)
    typed.write_parquet("t.parquet")
    lines = "\n".join(json.dumps(row, default=str) for row in typed.to_dicts())
    assert read_trace("t.parquet").jobs.drop("stem").to_dicts() == jobs_in(lines, "t.jsonl") == jobs_in(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv: the file is empty"),
        (HEADER, "t.csv: there is a header but no jobs"),
        ("submit_time,duraton,gpus\n0,1,1", "no 'duration' column, only submit_time, duraton, gpus. Did you mean"),
        (HEADER + "a,0,5,1\n\nb,0,-5,1", "t.csv, line 4: duration is '-5'. It cannot be negative."),
        (HEADER + "a,-1,5,1", "line 2: submit_time is '-1'. It cannot be negative."),
        (HEADER + "a,0,inf,1", "line 2: duration is 'inf'. Write a finite number."),
        (HEADER + "a,0,5,NaN", "line 2: gpus is 'NaN'. Write a finite number."),
        (HEADER + "a,0,5,1.5", "line 2: gpus is '1.5'. Write a whole number, or a fraction below 1."),
        (HEADER + "a,0,5,", "line 2: gpus is blank."),
        (HEADER + '"two\nlines",0,5,1\nb,0,5,many', "line 4: gpus is 'many'. Write a number."),
        (HEADER + "a,0,5,1\na,1,5,1", "line 3: job_id is 'a'. An earlier job has the same id."),
        (HEADER + "a,0,5,1,extra", "line 2: 5 cells under a header of 4."),
        (HEADER + 'a,0,5,1\n"b,0,5,1\nc,0,5,1', "line 3: a quote opens here and is never closed."),
        (HEADER + "a,01/02/2026 10:00,5,1", "The day or the month could come first."),
        (HEADER + "a,2026-09-03 10:00 CST,5,1", "any zone as +02:00"),
        (HEADER + f"a,2026-09-03 10:{'9' * 40}:00,5,1", "Write dates as 2026-09-30"),
        (HEADER + "a,Sep 2026,5,1", "Write dates as 2026-09-30"),
        (HEADER + "a,13/09/2026,5,1\nb,09/14/2026,5,1", "line 3: submit_time is '09/14/2026'"),
        (HEADER + "a,0,1:30,1", "hours and minutes, or minutes and seconds"),
        (HEADER + 'a,0,"7,200",1', "The comma could mark decimals or thousands."),
        ("submit_time;duration;gpus\n0;7.200;1", "The point could mark decimals or thousands."),
        (HEADER + "a,46268.3333333333,5,1", "a spreadsheet's day numbers"),
        (HEADER + "a,1790000000000,5,1", "too large for seconds"),
        ("submit_time,duration,gpus,workers\n0,5,8,3", "workers is '3'. The job's GPUs must divide"),
        ("submit_time,duration,gpus,memory\n0,5,8,65536", "Add the unit, as in 65536Mi."),
        ("submit_time,duration,gpus,checkpointable\n0,5,8,maybe", "Write true or false."),
        ("submit_time,duration,gpus,GPUs\n0,5,8,8", "the column 'gpus' appears twice"),
        ('{"submit_time": 0, "duration": 5, "gpus": 1}\n[]', "line 2: this is not a JSON object"),
        (b"\x1f\x8b\x08broken", "the gzip file is damaged"),
        (b"PAR1broken", "the Parquet file is damaged"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "this is not a text file"),
    ],
)
def test_bad_input_is_refused_with_its_place_and_cause(content, message):
    with pytest.raises(InputError) as refusal:
        jobs_in(content)
    assert message in str(refusal.value)


def test_a_job_may_be_called_total():
    assert [job["job_id"] for job in jobs_in(HEADER + "a,0,5,1\nsum,10,7,1\ntotal,20,9,2")] == ["a", "sum", "total"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("user", ["é", "²", "°C", "ÅÄÖ éèà ñ", "§±°§±°"])
def test_short_files_keep_their_letters(user, encoding):
    assert jobs_in(f"submit,elapsed,gpus,user\n0,1,1,{user}\n".encode(encoding))[0]["user"] == user


@pytest.mark.parametrize("user", ["Вани Товиву", "\u22121", "张伟"])
def test_utf8_is_never_taken_for_windows_1252(user):
    assert jobs_in(f"submit,elapsed,gpus,user\n0,1,1,{user}\n")[0]["user"] == user


def test_a_number_typed_as_text_in_a_workbook_may_be_ambiguous():
    book = openpyxl.Workbook()
    for row in (["submit_time", "duration", "gpus"], [0, "1.500", 1]):
        book.active.append(row)
    book.save("t.xlsx")
    with pytest.raises(InputError, match="The point could mark decimals or thousands"):
        read_trace("t.xlsx")
    assert read_trace("t.xlsx", decimal="comma").jobs["duration"][0] == 1500


def test_a_formula_with_no_saved_value_is_refused_only_in_a_column_that_is_read():
    book = openpyxl.Workbook()
    for row in (["submit_time", "duration", "gpus", "note"], [0, 5, 1, "=1+1"]):
        book.active.append(row)
    book.save("t.xlsx")
    assert len(read_trace("t.xlsx").jobs) == 1
    book.active.append([0, "=60*60", 1])
    book.save("t.xlsx")
    with pytest.raises(InputError, match="row 3: duration is a formula with no saved value"):
        read_trace("t.xlsx")


def test_an_imported_trace_may_repeat_ids():
    jobs = jobs_in("job_id,submission_time,duration,num_gpu\n7,0,5,1\n7#2,0,5,1\n7,0,5,1\n7,0,5,1")
    assert [job["job_id"] for job in jobs] == ["7", "7#2", "7#2#2", "7#3"]


def test_rows_are_numbered_across_files_and_a_file_named_after_a_cluster_is_that_clusters():
    files = [write(f"{name}.csv", "submit_time,duration,gpus\n0,5,8") for name in ("west", "east")]
    run = simulate(files, fleet_of({"east": [8], "west": [8]}), "fifo", routing="home")
    assert run.allocations.select("job_id", "cluster").rows() == [("1", "west"), ("2", "east")]


def test_alibabas_pods_are_understood_and_one_that_never_ran_is_skipped():
    pods = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time
    a,6000,1024,1,460,,10,500,100
    b,6000,1024,1,1000,,20,500,"""
    run = simulate(write("pods.csv", pods), fleet_of([8]), "fifo")
    assert run.jobs.select("gpus", "cpus", "memory_bytes", "duration").row(0) == (0.46, 6, GIB, 400)
    assert column(run, "state") == {"1": "finished", "2": "skipped"}


def test_sixths_of_a_gpu_still_share_one():
    assert jobs_in(HEADER + "a,0,5,0.16666667\nb,0,5,0.0001\nc,0,5,0.29")[0]["gpus"] == 166
    assert read_trace("t.csv").jobs["gpus"].to_list() == [166, 1, 290]


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1e3", 1000), ("26:00:01", 93601), ("2 days, 0:00:05", 172805), ("1.5h", 5400)]
)
def test_spellings_of_time(text, seconds):
    assert parse_seconds(text) == seconds


@pytest.mark.parametrize("text", ["2Ti", "2 TB", "2048", "2048G", "2097152Mi", "2199023255552"])
def test_spellings_of_memory(text):
    assert parse_bytes(text) == 2048 * GIB
