"""Other systems' files, recognised by their content."""

from pathlib import Path

import pytest

from gpufleet import InputError, import_fleet, read_fleet, read_trace, simulate
from gpufleet.model.units import CPU, GIB, GPU

from support.build import command, write
from support.samples import FLEETS, TRACES

SLURM = Path(__file__).with_name("slurm")


def rows_of(trace):
    rows = trace.jobs["job_id", "duration", "gpus", "recorded_delay"].rows()
    return [(job, seconds, gpus / GPU, wait) for job, seconds, gpus, wait in rows]


@pytest.mark.parametrize("layout", TRACES)
def test_a_trace_is_recognised_and_replays(layout):
    texts, expected = TRACES[layout]
    trace = read_trace([write(f"file{number}", text) for number, text in enumerate(texts)])
    assert rows_of(trace) == expected
    counts = simulate(trace, "2x8", "fifo").summary["jobs"]
    assert (counts["finished"], counts["rejected"]) == (sum(row[1] is not None for row in expected), 0)


@pytest.mark.parametrize("name", ["allocations", "allocations_epoch", "with_steps"])
def test_real_output_of_sacct(name):
    trace = read_trace(SLURM / f"sacct_{name}.psv")
    assert trace.jobs.drop("stem").equals(read_trace(SLURM / "sacct_allocations.psv").jobs.drop("stem"))
    assert rows_of(trace)[:5] == [
        ("1", 4, 2, 0),
        ("2", 3, 16, 0),
        ("1#2", 100, 2, 0),
        ("3", None, 1, None),
        ("4", 67, 1, 0),
    ]
    jobs = {job["job_id"]: job for job in trace.jobs.to_dicts()}
    assert not any("." in name for name in jobs)
    assert {"7_0", "12"} <= jobs.keys()
    assert (jobs["6"]["name"], jobs["6"]["team"], jobs["8"]["gpus"]) == ("name|with pipe", "vision", 0)
    assert (jobs["5"]["cpus"], jobs["5"]["memory"], jobs["5"]["time_limit"]) == (8 * CPU, 64 * GIB, 2 * 86_400)
    assert (jobs["2"]["workers"], jobs["3"]["time_limit"]) == (2, None)


@pytest.mark.parametrize(
    ("column", "year", "day"), [("Timelimit", "365-00:00:00", "1-0"), ("TimelimitRaw", 525_600, 1440)]
)
def test_the_year_that_backfill_gives_a_job_without_a_limit_is_no_limit(column, year, day):
    rows = f"JobID|Submit|Elapsed|AllocTRES|{column}\n1|0|01:00|gres/gpu=1|{year}\n2|0|01:00|gres/gpu=1|{day}\n"
    assert read_trace(write("jobs.psv", rows)).jobs["time_limit"].to_list() == [None, 86_400]


def test_sacct_without_the_fields_is_refused_with_the_command_and_without_gpus_gets_a_warning():
    with pytest.raises(
        InputError, match=r"lacks Submit, Elapsed, AllocTRES. Export it with: SLURM_TIME_FORMAT=%s sacct"
    ):
        read_trace(SLURM / "sacct_default.psv")
    write("jobs.psv", "JobID|Submit|Elapsed|AllocTRES\n1|0|01:00|cpu=4,node=1\n")
    assert "AccountingStorageTRES=gres/gpu" in simulate("jobs.psv", "1x8").summary["warnings"][0]


@pytest.mark.parametrize("layout", FLEETS)
def test_a_fleet_is_recognised_and_written_out_to_edit(layout, capsys):
    fleet = read_fleet(write("nodes.txt", FLEETS[layout]))
    assert [(node.name, node.gpus, node.gpu_type) for node in fleet.nodes] == [("gpu1", 8, "h100"), ("gpu2", 8, "h100")]
    assert "2 nodes, 16 GPUs (h100)" in command(capsys, "import-fleet nodes.txt").out
    assert read_fleet("fleet.yaml") == fleet


def test_real_output_of_sinfo_and_an_edited_fleet_file_is_never_replaced():
    found = import_fleet(SLURM / "sinfo_nodes.psv", "fleet.yaml")
    assert found["sources"][0]["notes"] == ["Nodes that were out of service, and are included: 1."]
    assert {(n.gpus, n.cpus, n.memory) for n in read_fleet("fleet.yaml").nodes} == {(8, 64 * CPU, 500 * GIB)}
    write("fleet.yaml", "# mine\n" + found["text"])
    with pytest.raises(InputError, match="may hold your edits"):
        import_fleet(SLURM / "sinfo_nodes.psv", "fleet.yaml")


def test_a_quick_fleet_suits_every_type_unless_it_names_one():
    write("jobs.csv", "submit_time,duration,gpus,gpu_type\n0,5,8,V100")
    assert [simulate("jobs.csv", size).summary["jobs"]["finished"] for size in ("16x8", "16x8:H100")] == [1, 0]


def test_an_ambiguous_file_names_the_option_that_settles_it(capsys):
    write("jobs.csv", "When;Took;Cards\n01/02/2026 10:00;1.500;8\n01/03/2026 10:00;2;8\n")
    line = "inspect jobs.csv --json --column submit_time=When --column duration=Took"
    for needed, option in [
        ("--column gpus=COLUMN", "--column gpus=Cards"),
        ("--dates day-first", "--dates month-first"),
        ("--decimal", "--decimal point --unit duration=h"),
    ]:
        refusal = command(capsys, line)
        assert (refusal.code, needed in refusal.err) == (2, True)
        line += f" {option}"
    found = command(capsys, line).json
    assert (found["span_seconds"], found["total"]["gpu_hours"]) == (86_400, 28)


def test_what_really_happened_stands_beside_each_policy(capsys):
    write("jobs.csv", TRACES["Helios"][0][0])
    said = command(capsys, "compare jobs.csv --fleet 2x8 --policy fifo --policy auto").out
    assert "In reality 2 of these jobs waited 30 s on average" in said
    assert "as recorded 30 s 60 s" in " ".join(said.split())
    assert simulate("jobs.csv", "2x8", compress=2).summary["recorded"] is None
