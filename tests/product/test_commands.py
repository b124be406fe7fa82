"""The command, as a user meets it."""

import csv
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import gpufleet
from gpufleet.formats.run import SCHEMAS
from gpufleet.study.repeats import interval_rank

from support.build import command, write

FLEET = "version: 1\nclusters:\n  - {name: east, nodes: [{count: 4, gpus: 8, gpu_type: H100}]}\n"
SIMULATE = "simulate t.csv --fleet f.yaml --out out"


@pytest.fixture(autouse=True)
def _inputs(_in_scratch_folder):
    gpufleet.generate("t.csv", jobs=300, gpus=32, load=0.9)
    write("f.yaml", FLEET)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, check=True
    )


def test_json_is_the_summary_file_and_nothing_else(capsys):
    result = command(capsys, f"{SIMULATE} --policy tiresias --checkpointable none --json")
    assert result.json == gpufleet.read_run("out").summary
    assert result.json["jobs"] == {"finished": 300, "rejected": 0, "skipped": 0}
    assert result.err.startswith("Warning: tiresias can stop jobs")


def test_the_outputs_begin_with_the_promised_columns(capsys):
    command(capsys, SIMULATE)
    assert (
        Path("out/jobs.csv")
        .read_text()
        .startswith(
            "job_id,state,submit_time,start_time,end_time,duration,gpus,delay,restarts,"
            "slowdown_seconds,lost_seconds,cloud_cost,workers,profile,reason"
        )
    )
    assert (
        Path("out/allocations.csv").read_text().startswith("job_id,run,cluster,node,gpus,devices,start_time,end_time")
    )


def test_the_same_input_gives_the_same_bytes_in_another_process_with_more_threads():
    for name, threads in ("1", "1"), ("2", "4"):
        line = f"-m gpufleet simulate t.csv --fleet f.yaml --jitter 30 --node-mtbf 1e6 --no-report --out {name}"
        python(*line.split(), PYTHONHASHSEED=name, POLARS_MAX_THREADS=threads)
    first, second = (
        {name: data for name, data in files_in(folder).items() if name.endswith(".csv")} for folder in "12"
    )
    assert first == second
    assert len(first) == len(SCHEMAS)


def test_the_jobs_of_a_run_are_a_trace_that_gives_the_same_run():
    first = gpufleet.simulate("t.csv", "f.yaml", out="out", report=False)
    assert gpufleet.simulate("out/jobs.csv", "out/replayed-fleet.yaml").jobs.equals(first.jobs)


def test_compare_gives_medians_and_intervals_over_seeds_with_jitter(capsys):
    result = command(capsys, "compare t.csv --fleet f.yaml --policy fifo --policy sjf --repeats 5 --json")
    means = sorted(
        gpufleet.simulate("t.csv", "f.yaml", "fifo", jitter=30, seed=s).summary["mean_delay"] for s in range(5)
    )
    fifo = result.json["policies"]["fifo"]
    assert (fifo["mean_delay"], fifo["intervals"]["mean_delay"]) == (means[2], [means[0], means[4]])
    assert gpufleet.read_run("gpufleet-out/fifo").summary["mean_delay"] == means[2]
    assert result.json["policies"]["sjf"]["clairvoyant"]
    assert {"report.html", "comparison.json", "sjf/report.html"} <= files_in("gpufleet-out").keys()


@pytest.mark.parametrize(("count", "rank", "confidence"), [(5, 0, 0.9375), (10, 1, 0.9785), (20, 5, 0.9586)])
def test_intervals_are_those_of_the_sign_test(count, rank, confidence):
    assert interval_rank(count) == (rank, pytest.approx(confidence, abs=1e-4))


def test_a_setting_goes_to_the_policies_that_have_it(capsys):
    line = "compare t.csv --fleet f.yaml --policy fifo --policy easy --set reserve.quantile=0.5 --no-report --json"
    assert command(capsys, line).json["policies"]["easy"]["stages"]["reserve"]["quantile"] == 0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulate empty.csv --fleet f.yaml --out out", "empty.csv: the file is empty."),
        ("simulate nowhere.csv --fleet f.yaml --out out", "nowhere.csv: cannot read it"),
        ("simulate t.csv --fleet typo.yaml --out out", "typo.yaml, line 3: clusters[0].nodes[0].cuont: unknown key."),
        (f"{SIMULATE} --policy gredy", "Unknown policy 'gredy'. Did you mean 'greedy'?"),
        (f"{SIMULATE} --routing away", "--routing cannot be 'away'."),
        (f"{SIMULATE} --restart-cost -1", "--restart-cost cannot be -1.0."),
        (f"{SIMULATE} --compress nan", "--compress cannot be nan."),
        (f"{SIMULATE} --set walk", "--set cannot be 'walk'."),
        (f"{SIMULATE} --set walk.skp=1", "has no setting 'skp'. Did you mean 'skip'?"),
        ("simulate away.csv --fleet f.yaml --routing home --out out", "--routing home needs each job's cluster"),
        ("simulate out/jobs.csv --fleet f.yaml --out out", "writing the results would replace this"),
        ("simulate t.csv --fleet f.yaml --out t.csv", "t.csv: cannot write there"),
        ("compare t.csv --fleet f.yaml --policy fifo --policy fifo --out out", "Two policies are named 'fifo'."),
        ("compare t.csv --fleet f.yaml --policy escape.yaml --out out", "The policy name '../x' cannot name a folder."),
        ("compare t.csv --fleet f.yaml --repeats 0 --out out", "--repeats cannot be 0."),
        ("pack t.csv --fleet f.yaml --demand 0 --out out", "--demand cannot be 0.0."),
        ("why nobody --run out", "The run has no job 'nobody'."),
        ("why 1 --run .", "summary.json is missing."),
    ],
)
def test_bad_input_gives_one_message_and_leaves_earlier_results_untouched(capsys, line, message):
    write("empty.csv", "")
    write("away.csv", "submit_time,duration,gpus,cluster\n0,1,1,west")
    write("typo.yaml", FLEET.replace("count", "cuont"))
    write("escape.yaml", "name: ../x")
    command(capsys, f"{SIMULATE} --policy fifo --no-report")
    before = files_in(".")
    result = command(capsys, f"{line} --json")
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert files_in(".") == before


def test_a_run_without_a_report_removes_the_earlier_runs(capsys):
    command(capsys, SIMULATE)
    command(capsys, f"{SIMULATE} --no-report")
    assert not Path("out/report.html").exists()


def test_formulas_stay_text_in_a_spreadsheet_and_come_back_as_they_were():
    names = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "'=quoted", "it's"]
    write(
        "t.csv",
        "job_id,submit_time,duration,gpus\n" + "".join(f"{name},0,5,1\n" for name in names).replace("'=", "''="),
    )
    gpufleet.simulate("t.csv", "f.yaml", out="out", report=False)
    for table in ("jobs", "allocations"):
        cells = [row[0] for row in csv.reader(Path(f"out/{table}.csv").read_text().splitlines()[1:])]
        assert cells == ["'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "''=quoted", "it's"]
    assert gpufleet.read_run("out").jobs["job_id"].to_list() == names


def test_inspect_tells_what_was_left_out_and_the_load(capsys):
    rows = "0,3600,16,east,H100,x\n3600,3600,8,\x1b[2J[red],,x\n5,,1,east,,x\n5,5,99,east,,x"
    write("t.csv", f"submit_time,duration,gpus,cluster,gpu_type,colour\n{rows}")
    found = command(capsys, "inspect t.csv --fleet f.yaml --json").json
    assert found["jobs"] == {"read": 4, "replayable": 2, "rejected": 1, "skipped": 1}
    assert [found[by][name]["load"] for by, name in (("by_cluster", "east"), ("by_gpu_type", "H100"))] == [0.5, 0.5]
    assert found["total"]["load"] == 0.75
    text = command(capsys, "inspect t.csv --fleet f.yaml").out
    assert "not used: colour" in text
    assert "1 rejected, such as job 4: can never fit: it needs 99 GPUs" in text
    assert "\\x1b[2J[red]" in text


def test_a_trace_in_which_nothing_fits_still_gives_a_report(capsys):
    write("t.csv", "submit_time,duration,gpus\n0,5,99")
    result = command(capsys, "compare t.csv --fleet f.yaml --repeats 2")
    assert (result.code, result.out.splitlines()[0]) == (0, "No job could run on this fleet.")


def test_pack_places_pods_until_the_demand_is_reached(capsys):
    write("pods.csv", "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1000,1024,1,600")
    write("nodes.csv", "sn,cpu_milli,memory_mib,gpu,model\nn0,64000,262144,8,T4\nn1,1000,262144,2,T4")
    found = command(capsys, "pack pods.csv --fleet nodes.csv --policy fgd --demand 1.3 --json").json
    assert (found["pods"], found["allocation"]) == ({"placed": 9, "dropped": 12}, 0.54)


def test_help_loads_nothing_heavy():
    loaded = python("-X", "importtime", "-m", "gpufleet", "--help").stderr
    assert not [name for name in ("polars", "numpy", "pydantic", "plotly") if f" {name}\n" in loaded]


def test_a_terminal_is_shown_a_progress_bar():
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "gpufleet", *SIMULATE.split(), "--no-report"]
    subprocess.run(line, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"Replaying" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


def test_every_public_name_can_be_imported():
    assert all(callable(getattr(gpufleet, name)) for name in gpufleet.__all__)
