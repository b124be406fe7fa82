"""What `sacct` says of a job is kept. The files named `kinds` are exports of one recording of Slurm 22.05."""

from datetime import datetime, timedelta, timezone
from pathlib import Path
from random import Random

import pytest

from gpufleet import InputError, read_fleet, read_trace, simulate
from gpufleet.formats.trace.importers.sacct.export import FIELDS

from support.build import column, command, write
from support.invariants import check_run

SLURM = Path(__file__).with_name("slurm")
KINDS, NODES = SLURM / "sacct_kinds.psv", SLURM / "sinfo_kinds.psv"
ONE_GPU, FULL_NODE = "gres/gpu=1,node=1", "gres/gpu=8,node=1"


def export(header, *rows, name="jobs.psv"):
    return write(name, "\n".join([header, *rows]) + "\n")


def values(trace, name):
    return dict(trace.jobs.select("job_id", name).iter_rows())


def held(run, job):
    return sorted(run.allocations.filter(job_id=job).select("node", "gpus").rows())


def test_a_real_recording_replays_as_it_ran():
    check_run(run := simulate(KINDS, NODES, "greedy"))
    assert run.summary["jobs"] == {"finished": 19, "rejected": 0, "skipped": 0}
    assert sorted(run.allocations.filter(job_id="1")["devices"]) == ["0", "2 3"]  # one A100 and both V100s
    assert held(run, "2") == [("gpu2", 0.25)]  # 2 of a card's 8 shards
    assert held(run, "3") == [("gpu3", 0.25)]  # mps:25
    assert held(run, "15") == [("gpu1", 4), ("gpu4", 7)]  # no node but gpu4 has 5
    assert sorted(gpus for _, gpus in held(run, "21")) == [0.5, 1, 4]
    parents = {job: text for job, text in column(run, "depends_on").items() if text}
    assert parents == {"6": "5", "9": "8_0|8_1|8_2|8_3", "20#2": "20"}
    of = {job["job_id"]: job for job in run.jobs.to_dicts()}
    assert (of["5"]["partition"], of["5"]["qos"], of["12"]["name"], of["11"]["duration"]) == (
        "big",
        "normal",
        "pipe",
        1,
    )
    assert (of["4"]["gpu_type"], of["4"]["ran_on"]) == ("", "a100")
    assert [of[job]["recorded_delay"] for job in ("6", "13", "8_2", "14")] == [0, 0, 0, 18]


def same_jobs(one, other, *names):
    def relative(trace):
        return trace.jobs.with_columns(trace.jobs["submit_time"] - trace.jobs["submit_time"].min()).drop("stem")

    return relative(one).select(names or "*").equals(relative(other).select(names or "*"))


def test_real_output_across_a_repeated_hour():
    trace = read_trace(SLURM / "sacct_kinds_repeated_hour.psv")
    assert same_jobs(trace, read_trace(KINDS))
    assert "The clocks went back an hour on 2026-12-31" in trace.warnings[0]


def test_real_output_with_no_header(capsys):
    fields, bare = KINDS.read_text().partition("\n")[0].replace("|", ","), SLURM / "sacct_kinds_no_header.psv"
    assert same_jobs(read_trace(bare, fields=fields), read_trace(KINDS))
    assert same_jobs(read_trace(KINDS, fields=fields), read_trace(KINDS))
    lined_up = read_trace(
        SLURM / "sacct_kinds_lined_up.txt", fields="jobid%20,user,state,submit,start,end,alloctres,jobname"
    )
    assert same_jobs(lined_up, read_trace(KINDS), "job_id", "duration", "gpus", "name")
    assert "--fields JobID,User" in command(capsys, f"inspect {bare}").err
    assert command(capsys, f"inspect {bare} --fields {fields} --json").json["jobs"]["read"] == 19
    with pytest.raises(InputError, match="20 cells, but --fields names 3"):
        read_trace(bare, fields="JobID,Submit,Elapsed")


def local(moment, change, hours):
    """`hours` are the zone's before and after the change."""
    return f"{moment.astimezone(timezone(timedelta(hours=hours[moment >= change]))):%Y-%m-%dT%H:%M:%S}"


@pytest.mark.parametrize("with_elapsed", [True, False])
@pytest.mark.parametrize(
    ("change", "hours"),
    [("2025-11-02T06:00Z", (-4, -5)), ("2025-10-26T01:00Z", (2, 1)), ("2026-03-29T01:00Z", (1, 2))],
)
def test_waits_and_order_are_right_when_the_clocks_change(change, hours, with_elapsed):
    change, random, rows, truth = datetime.fromisoformat(change), Random(0), [], []
    for number, second in enumerate(range(-4 * 3600, 4 * 3600, 400)):
        wait, duration = random.randrange(3000), random.randrange(3000)
        times = [
            local(change + timedelta(seconds=second + after), change, hours) for after in (0, wait, wait + duration)
        ]
        rows.append(f"{number}|{'|'.join(times)}|{ONE_GPU}" + f"|{duration}" * with_elapsed)
        truth.append((number * 400, wait, duration))
    header = "JobID|Submit|Start|End|AllocTRES" + "|ElapsedRaw" * with_elapsed
    # The last export overlaps the first, and saw no change itself.
    jobs = read_trace([export(header, *rows[:65]), export(header, *rows[55:], name="later.psv")]).jobs
    found = jobs.select(jobs["submit_time"] - jobs["submit_time"].min(), "recorded_delay", "duration").rows()
    if with_elapsed or hours[1] < hours[0]:
        assert found == truth
    else:  # nothing shows that an hour was skipped
        assert found[:20] == truth[:20]


def test_a_job_that_was_suspended_for_an_hour_changes_no_clock():
    rows = [f"{n}|2026-03-29T00:00:00|2026-03-29T00:00:00|2026-03-29T09:00:00|{n}:00:00|{ONE_GPU}" for n in (8, 9)]
    assert read_trace(export("JobID|Submit|Start|End|Elapsed|AllocTRES", *rows)).warnings == []


def test_attempts_run_in_order_and_each_is_submitted_when_the_one_before_ends():
    rows = [f"1|u|0|0|5000|{FULL_NODE}", *(f"2|u|{t}|{t + 10}|{t + 1000}|{ONE_GPU}" for t in (2010, 10, 1010))]
    run = simulate(export("JobID|User|Submit|Start|End|AllocTRES", *rows), "1x8", "greedy")
    assert column(run, "start_time") == {"1": 0, "2": 5000, "2#2": 5990, "2#3": 6980}
    assert column(run, "delay") == {"1": 0, "2": 4990, "2#2": 0, "2#3": 0}
    assert run.waits["job_id"].to_list() == ["2"]


def test_an_id_that_wrapped_around_to_another_user_is_another_job():
    trace = read_trace(export("JobID|User|Submit|Start|End|AllocTRES", f"1|u|0|0|9|{ONE_GPU}", f"1|v|9|9|20|{ONE_GPU}"))
    assert values(trace, "depends_on") == {"1": "", "1#2": ""}


@pytest.mark.parametrize(
    ("option", "parents"),
    [
        ("--dependency=afterok:1:2_0", "1|2_0"),
        ("-d afterany:2,afternotok:99", "2_0|2_1"),
        ("--dependency 'aftercorr:2'", "2_1"),
        ("-dsingleton", "1"),
        ("-d afterok:1?afterok:2", ""),
        ("-d after:1+10", ""),
        ("-d afterok:3", ""),  # it had not ended, so somebody removed the dependency
    ],
)
def test_dependencies_in_the_submit_line(option, parents):
    rows = ["1|0|0|50|sbatch|same", "2_0|0|0|60|sbatch|a", "2_1|0|0|70|sbatch|a", "3|0|0|900|sbatch|b"]
    rows.append(f"4_1|5|80|90|sbatch {option} run.sh|same")
    trace = read_trace(export("JobID|Submit|Start|End|SubmitLine|JobName|AllocTRES", *(f"{r}|{ONE_GPU}" for r in rows)))
    assert values(trace, "depends_on")["4_1"] == parents
    ended = max({"": 5, "1": 50, "2_0": 60, "2_1": 70}[parent] for parent in parents.split("|"))
    assert values(trace, "recorded_delay")["4_1"] == 80 - ended


def test_the_fields_that_the_manual_names_survive_bars_and_line_ends():
    line = "sbatch -J a|b --wrap cat x | sort\ncat y | sort | uniq"
    row = f"7|u|{line}|lab|gpu|high|COMPLETED|0|0|5|65|01:00|note|10:00|1|n1|{ONE_GPU}|{ONE_GPU}|a|b"
    jobs = read_trace(export(FIELDS.replace(",", "|"), row)).jobs
    assert jobs["job_id", "name", "team", "qos", "time_limit"].rows() == [("7", "a|b", "lab", "high", 600)]


@pytest.mark.parametrize("ahead", [None, 0, 5.5, -8])
def test_a_job_that_gpufleet_kept_waiting_has_its_true_wait(ahead):
    def shown(second):
        moment = datetime.fromtimestamp(1_800_000_000 + second, timezone(timedelta(hours=ahead or 0)))
        return f"{moment.timestamp():.0f}" if ahead is None else f"{moment:%Y-%m-%dT%H:%M:%S}"

    comment = "gpufleet: managed eligible="
    rows = [
        f"{job}|{shown(0)}|{shown(5000)}|{shown(5000)}|01:00|{comment}{1_800_000_000 + true} x|{ONE_GPU}"
        for job, true in ((1, 1), (2, 4000))
    ]
    trace = read_trace(export("JobID|Submit|Eligible|Start|Elapsed|AdminComment|AllocTRES", *rows))
    assert values(trace, "recorded_delay") == {"1": 4999, "2": 1000}


def test_with_no_record_of_the_request_a_job_keeps_to_the_type_that_it_was_given():
    write("nodes.psv", "NODELIST|GRES\nn1|gpu:a100:1\nn2|gpu:v100:1\n")
    given = "gres/gpu:a100=1,gres/gpu=1,node=1"
    export("JobID|Submit|Elapsed|AllocTRES", *(f"{n}|0|01:00|{given}" for n in (1, 2)))
    assert column(simulate("jobs.psv", "nodes.psv", "greedy"), "delay") == {"1": 0, "2": 60}
    assert column(simulate("jobs.psv", "1x8:H100", "greedy"), "delay") == {"1": 0, "2": 0}
    export("JobID|Submit|Elapsed|ReqTRES|AllocTRES", *(f"{n}|0|01:00|{ONE_GPU}|{given}" for n in (1, 2)))
    assert column(simulate("jobs.psv", "nodes.psv", "greedy"), "delay") == {"1": 0, "2": 0}


def test_shards_and_mps_are_as_large_as_on_the_node_or_the_type_that_had_them():
    write("nodes.psv", "NODELIST|GRES\nn1|gpu:a:2,shard:a:8\nn2|gpu:b:1,shard:b:10\nn3|gpu:c:2,mps:400\n")
    rows = ["1|n1|gres/shard=1", "2|n2|gres/shard=1", "3||gres/shard:b=5,gres/shard=5", "4|n3|gres/mps=50"]
    export("JobID|NodeList|AllocTRES|Submit|Elapsed", *(f"{row},node=1|0|01:00" for row in rows))
    run = simulate("jobs.psv", "nodes.psv", "greedy")
    assert [held(run, job) for job in "1234"] == [[("n1", 0.25)], [("n2", 0.1)], [("n2", 0.5)], [("n3", 0.25)]]
    assert column(simulate("jobs.psv", "1x8", "greedy"), "gpus")["4"] == 0.5


def test_scontrol_gives_the_partitions_too():
    fleet = read_fleet(write("nodes.txt", "NodeName=n1 CPUTot=8\n   Gres=gpu:8\n   Partitions=all,own \n"))
    assert fleet.nodes[0].labels == (("slurm/partition.all", "true"), ("slurm/partition.own", "true"))


@pytest.mark.parametrize("fleet", ["nodes.psv", "slurm.conf"])
def test_the_components_of_a_job_may_lie_in_different_partitions(fleet):
    nodes = "NodeName=c1 CPUs=64\nNodeName=g1 CPUs=8 Gres=gpu:8\n"
    write("slurm.conf", nodes + "PartitionName=cpu Nodes=c1 Default=YES\nPartitionName=gpu Nodes=g1\n")
    write("nodes.psv", "NODELIST|PARTITION|CPUS|GRES\nc1|cpu|64|(null)\ng1|gpu|8|gpu:8\n")
    rows = ["6+0|cpu|0|01:00|cpu=64,node=1", "6+1|gpu|0|01:00|cpu=8,gres/gpu=8,node=1"]
    run = simulate(export("JobID|Partition|Submit|Elapsed|AllocTRES", *rows), fleet, "greedy")
    assert held(run, "6") == [("c1", 0), ("g1", 8)]


@pytest.mark.parametrize("job", ["7_[1-9]", "7_[1,3,5-99:2%4]", "7_[1-3,5,7...]", "7_[10-10000+"])
@pytest.mark.parametrize("start", ["None", "100", "160"])
def test_a_cancelled_range_of_array_tasks_never_ran(job, start):
    rows = [f"7_0|COMPLETED|0:0|100|100|160|{ONE_GPU}", f"{job}|CANCELLED by 0|3:0|100|{start}|160|{ONE_GPU}"]
    run = simulate(export("JobID|State|ExitCode|Submit|Start|End|ReqTRES", *rows), "1x8", "fifo")
    assert column(run, "state") == {"7_0": "finished", job: "skipped"}


OPEN = "JobID|State|Submit|Start|End|Elapsed|Timelimit|NodeList|AllocTRES"


@pytest.mark.parametrize("fleet", ["2x8", "nodes.psv"])
def test_a_runaway_with_no_time_limit_ends_when_its_gpus_were_given_to_another_job(fleet):
    write("nodes.psv", "NODELIST|GRES\nn[1-2]|gpu:8\n")
    rows = [
        "1|RUNNING|0|0|Unknown|365-00:00:00|UNLIMITED|n1|gres/gpu=6,node=1",
        "2|RUNNING|0|0|Unknown|30-00:00:00|UNLIMITED|n2|gres/gpu=4,node=1",
        "3|COMPLETED|500|500|600|01:40|10:00|n[1-2]|gres/gpu=6,node=2",  # which may have been 2 + 4
        "4|COMPLETED|9000|9000|9100|01:40|10:00|n1|gres/gpu=4,node=1",
    ]
    run = simulate(export(OPEN, *rows), fleet, "greedy")
    assert column(run, "duration") == {"1": 9000, "2": 30 * 86_400, "3": 100, "4": 100}
    assert any("later jobs were given, and ended then: 1, such as job 1" in each for each in run.summary["warnings"])


def test_an_open_record_ends_with_the_next_attempt_or_else_with_the_export():
    rows = ["1|0|0|Unknown", "1|700|700|800", "2|100|100|Unknown"]
    trace = read_trace(export("JobID|Submit|Start|End|AllocTRES", *(f"{row}|{ONE_GPU}" for row in rows)))
    assert values(trace, "duration") == {"1": 700, "1#2": 100, "2": 700}
    assert values(trace, "depends_on")["1#2"] == "1"
