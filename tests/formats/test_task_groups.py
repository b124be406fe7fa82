"""Jobs of several task groups, spread and topology levels, in traces of our own and of other systems."""

import json
import random
from dataclasses import replace

import polars as pl
import pytest

from gpufleet import InputError, inspect, read_run, read_trace, simulate, why
from gpufleet.formats.trace.groups import format_groups, parse_groups
from gpufleet.model.fleet import Cluster, Fleet, Node, Queue
from gpufleet.model.job import TaskGroup
from gpufleet.model.units import CPU, GIB, GPU
from gpufleet.replay.rewind import Rewind
from gpufleet.replay.workload import requests_in
from gpufleet.report.digest import digest

from support.bookings import bookings
from support.build import column, fabric_of, trace_of, write
from support.invariants import check_run, check_state
from support.samples import _pod

HEAD_AND_WORKERS = TaskGroup(1, 0, 4 * CPU), TaskGroup(2, 8 * GPU, 0, 64 * GIB, ("A", "B"), spread=True)
AS_JSON = [{"gpus": 0, "cpus": 4}, {"workers": 2, "gpus": 8, "memory": "64Gi", "gpu_type": ["A", "B"], "spread": True}]
SACCT = "JobID|Submit|Start|End|ReqTRES|AllocTRES\n"


def groups_in(trace):
    return [request.groups for request in requests_in(trace.jobs)]


def one_job(**columns):
    return trace_of([{"submit_time": 0, "duration": 5, **columns}])


def nodes_of(run):
    return {
        job: [row[0] for row in rows] for job, rows in run.allocations["job_id", "node"].rows_by_key("job_id").items()
    }


@pytest.mark.parametrize(
    "text",
    [
        "1x0 cpus=4 + 2x8 memory=64Gi gpu_type=A|B spread",
        "0 CPUs = 4+2 \u00d7 8, Memory=64 GB, GPU_Type=B|A, spread=yes",
        json.dumps(AS_JSON),
    ],
)
def test_groups_as_people_type_them(text):
    (job,) = (trace := one_job(task_groups=text)).jobs.to_dicts()
    assert groups_in(trace) == [HEAD_AND_WORKERS]
    assert (job["gpus"], job["cpus"], job["memory"], job["workers"]) == (16 * GPU, 4 * CPU, 128 * GIB, 3)


def test_groups_are_a_list_in_json_lines_and_in_parquet():
    job = {"submit_time": 0, "duration": 5, "task_groups": AS_JSON}
    write("jobs.jsonl", json.dumps(job) + "\n" + json.dumps({"submit_time": 0, "duration": 5, "gpus": 1}))
    assert groups_in(read_trace("jobs.jsonl")) == [HEAD_AND_WORKERS, (TaskGroup(1, GPU, splits=True),)]
    same_keys = [dict.fromkeys(AS_JSON[1]) | AS_JSON[0], {"cpus": None} | AS_JSON[1]]
    pl.DataFrame([job | {"task_groups": same_keys}]).write_parquet("jobs.parquet")
    assert groups_in(read_trace("jobs.parquet")) == [HEAD_AND_WORKERS]


def test_the_jobs_own_columns_hold_for_the_groups_that_say_nothing_else():
    text = "2x1 + 1x2 gpu_type=B spread=false preferred_topology=block"
    trace = one_job(task_groups=text, gpu_type="A", spread=True, required_topology="rack")
    first = TaskGroup(2, GPU, gpu_types=("A",), spread=True, topology="rack", topology_required=True)
    assert groups_in(trace) == [(first, TaskGroup(1, 2 * GPU, gpu_types=("B",), topology="block"))]


@pytest.mark.parametrize("name", ["H100", "Tesla V100", "1g.10gb+me"])
def test_what_is_written_reads_back_exactly(name):
    groups = TaskGroup(3, 333, 1234, 1_500_000_001, (name,), topology="rack"), TaskGroup(9_000_000, 0, 1, 1)
    assert parse_groups(format_groups(groups)) == groups


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"task_groups": "head and workers"}, "In group 1: Write groups such as"),
        ({"task_groups": "1x8 +"}, "In group 2: Write groups such as"),
        ({"task_groups": "1x8 4x1"}, "'4x1' is no KEY=VALUE. Join groups with"),
        ({"task_groups": "1x8 + 2x1 cpu=4"}, "In group 2: there is no key 'cpu'. Did you mean 'cpus'"),
        ({"task_groups": "1x8 cpus=1 cpus=2"}, "cpus is given twice"),
        ({"task_groups": "0x8"}, "a whole number above 0"),
        ({"task_groups": "2x1.5"}, "a whole number, or a fraction below 1"),
        ({"task_groups": "2x1 cpus=-1"}, "cpus cannot be negative"),
        ({"task_groups": "2x1 memory=lots"}, "memory is 'lots'. Write a size"),
        ({"task_groups": "2x1 memory=1e308T"}, "too many bytes"),
        ({"task_groups": "2x1 spread=maybe"}, "spread must be true or false"),
        ({"task_groups": "99999999999x1"}, "too many workers"),
        ({"task_groups": "+".join("1" * 1001)}, "1 to 1,000 groups"),
        ({"task_groups": "[{]"}, "no JSON list of groups"),
        ({"task_groups": '[{"workers": 2}]'}, "give the gpus of each worker"),
        ({"task_groups": "1x8 + 4x1", "gpus": 8}, "gpus is '8'. It is the whole job's, and its task_groups add up"),
        ({"task_groups": "1x8 cpus=4 + 4x1", "cpus": 5}, "cpus is '5'. It is the whole job's"),
        ({"task_groups": None}, "task_groups is blank"),
        ({"gpus": 1, "required_topology": "rack", "preferred_topology": "block"}, "Leave one of the two blank"),
        ({"gpus": 1, "node_selector": "ssd"}, "as KEY=VALUE"),
        ({"gpus": 8, "segment_size": 2}, "Give the job's workers too"),
        ({"gpus": 8, "workers": 2, "segment_topology": "rack"}, "Give a segment_size too"),
        ({"task_groups": "2x1 segment_size=1.5"}, "segment_size must be a whole number"),
        ({"gpus": 1, "max_domains": "leaf=0"}, "such as leaf=2"),
        ({"gpus": 1, "spread": "wide"}, "Write true or false"),
    ],
)
def test_bad_groups_are_refused_with_the_line_and_the_cause(columns, words):
    with pytest.raises(InputError, match=f"trace.csv, line 2: .*{words}"):
        one_job(**columns)


def test_words_for_no_value_are_blank_and_a_level_that_no_node_has_gets_a_warning():
    trace = one_job(gpus=1, task_groups="n/a", required_topology="None", preferred_topology="Rack", node_selector="-")
    run = simulate(trace, racks(wired=False), "fifo")
    assert run.summary["jobs"]["finished"] == 1
    assert "the topology level 'Rack', which no node has" in run.summary["warnings"][0]


def racks(wired):
    nodes = [Node.uniform(f"n{n}", 8, "AB"[n % 2], 32 * CPU, 256 * GIB) for n in range(8)]
    nodes = tuple(replace(node, domains=(("rack", f"r{n // 4}"),)) for n, node in enumerate(nodes))
    return Fleet((Cluster("c", nodes, fabric_of(8, 2, spines=16) if wired else None),))


def random_jobs(draw):
    def group():
        rules = ["", "", "spread", "spread", "gpu_type=A", "required_topology=rack", "preferred_topology=rack"]
        return f"{draw.randint(1, 3)}x{draw.choice([0, 0.5, 1, 2, 4])} cpus={draw.randint(0, 9)} {draw.choice(rules)}"

    return [
        {
            "job_id": f"j{number}",
            "submit_time": 60 * number,
            "duration": draw.randint(100, 5000),
            "task_groups": " + ".join(group() for _ in range(draw.randint(1, 3))),
            "checkpointable": True,
            "priority": draw.randint(0, 1),
        }
        for number in range(40)
    ]


@pytest.mark.parametrize(("policy", "wired"), [("auto", False), ("auto", True), ("defrags", False), ("srtf", False)])
def test_a_run_keeps_the_groups_for_why_and_is_a_trace_that_gives_the_same_run(policy, wired):
    with bookings() as booked:
        run = simulate(trace_of(random_jobs(random.Random(1))), racks(wired), policy, out="out", report=False)
    check_run(run)
    assert run.summary["jobs"]["finished"] > 35
    assert simulate("out/jobs.csv", "out/replayed-fleet.yaml", policy).jobs.equals(run.jobs)
    with bookings() as rewound:
        scheduler = Rewind(read_run("out")).advance(2000.5)
        if not wired:  # it books no links
            check_state(scheduler)
        scheduler.step(2000.5, ())
    assert len(rewound) > 5
    assert rewound == {job: booked[job] for job in rewound}
    assert why("j39", "out")["story"][-1]["text"] == "finished"


def test_a_slurm_job_is_replayed_on_as_many_nodes_as_it_had():
    sizes = {"even": (4, 2), "uneven": (3, 2), "wide": (10, 3), "one": (8, 1)}
    rows = (
        f"{n}|{n}00|{n}00|{n}50||cpu=7,gres/gpu={gpus},node={nodes}\n"
        for n, (gpus, nodes) in enumerate(sizes.values(), 1)
    )
    run = simulate(write("jobs.psv", SACCT + "".join(rows)), "4x8", "greedy")
    check_run(run)
    assert [len(set(nodes)) for nodes in nodes_of(run).values()] == [2, 2, 3, 1]
    assert run.allocations.filter(job_id="3")["gpus"].to_list() == [4, 3, 3]


def test_a_heterogeneous_job_is_one_job_in_each_of_its_attempts_however_often_it_is_listed():
    rows = "".join(
        f"6+0|{time}|{time}|{time + 9}|gres/gpu:a=8|cpu=8,gres/gpu=8,node=1\n"
        f"6+1|{time}|{time}|{time + 9}||cpu=2,node=2\n"
        for time in (100, 200, 200)
    )
    trace = read_trace(write("jobs.psv", SACCT + rows))
    assert trace.jobs["job_id", "duration"].rows() == [("6", 9), ("6#2", 9)]
    assert groups_in(trace) == [(TaskGroup(1, 8 * GPU, 8 * CPU, 0, ("a",)), TaskGroup(2, 0, CPU, spread=True))] * 2


def test_a_slurm_job_keeps_to_its_partition_if_the_fleet_has_partitions():
    rows = "".join(f"{n}|{name}|0|01:00|gres/gpu=8,node=1\n" for n, name in enumerate(["own", "own", "all", "gone"]))
    write("jobs.psv", "JobID|Partition|Submit|Elapsed|AllocTRES\n" + rows)
    write("nodes.psv", "NODELIST|PARTITION|GRES\nn[1-4]|all*|gpu:8\nn2|own|gpu:8\n")
    check_run(run := simulate("jobs.psv", "nodes.psv", "greedy", out="out", report=False))
    assert nodes_of(run) == {"0": ["n2"], "2": ["n1"], "3": ["n3"], "1": ["n2"]}
    assert simulate("out/jobs.csv", "out/replayed-fleet.yaml", "greedy").jobs.equals(run.jobs)
    assert simulate("jobs.psv", "4x8", "greedy").summary["max_delay"] == 0


def test_shards_are_parts_of_a_gpu_if_the_fleet_says_how_large():
    write("jobs.psv", SACCT + "1|0|0|9||gres/shard=2,node=1\n2|0|0|9||gres/shard=9,node=1\n3|0|0|9||gres/gpu=1,node=1")
    write("nodes.psv", "NODELIST|GRES\nn1|gpu:a100:2,shard:a100:16\n")
    assert column(simulate("jobs.psv", "nodes.psv", "fifo"), "gpus") == {"1": 0.25, "2": 2, "3": 1}
    assert column(simulate("jobs.psv", "1x8", "fifo"), "gpus") == {"1": 1, "2": 1, "3": 1}


def test_a_pod_on_a_time_sliced_node_had_a_part_of_a_gpu():
    pods = [_pod("sliced", 0, 0, 5, 1), _pod("whole", 0, 0, 5, 1)]
    pods[1]["spec"]["nodeName"] = "b"
    write("pods.json", json.dumps({"kind": "List", "items": pods}))
    nodes = [
        {"metadata": {"name": name, "labels": labels}, "status": {"allocatable": {"nvidia.com/gpu": "4"}}}
        for name, labels in {"a": {"nvidia.com/gpu.replicas": "4"}, "b": {}}.items()
    ]
    write("nodes.json", json.dumps({"kind": "List", "items": nodes}))
    assert column(simulate("pods.json", "nodes.json", "fifo"), "gpus") == {"ml/sliced": 0.25, "ml/whole": 1}


def test_a_record_that_slurm_never_closed_ends_at_its_time_limit():
    rows = "1|0|0|Unknown|365-00:00:00|02:00:00|gres/gpu=8\n2|0|0|Unknown|02:05:00|02:00:00|gres/gpu=8\n"
    trace = read_trace(write("jobs.psv", "JobID|Submit|Start|End|Elapsed|Timelimit|AllocTRES\n" + rows))
    assert trace.jobs["duration"].to_list() == [7200, 7500]
    assert "past their time limit" in trace.warnings[-1]


def test_alibabas_tasks_are_groups():
    write("jobs.csv", "j,i,u,Terminated,100.0,900.0\n")
    write(
        "tasks.csv", "j,ps,1.0,Terminated,150.0,900.0,400.0,2.0,,\nj,w,2.0,Terminated,150.0,900.0,100.0,1.0,50.0,T4\n"
    )
    groups = TaskGroup(1, 0, 4 * CPU, 2 * GIB), TaskGroup(2, GPU // 2, CPU, GIB)
    assert groups_in(read_trace(["jobs.csv", "tasks.csv"])) == [groups]


def test_inspect_counts_each_groups_gpus_under_its_own_type():
    rows = ["0,3600,1x0 cpus=4 + 2x8 gpu_type=H100", "0,3600,1x1 gpu_type=H100 + 1x2 gpu_type=T4", "0,3600,1x4"]
    found = inspect(write("jobs.csv", "\n".join(["submit_time,duration,task_groups", *rows])))
    assert {name: each["gpu_hours"] for name, each in found["by_gpu_type"].items()} == {"": 4, "H100": 17, "T4": 2}


def test_the_report_sets_a_parents_own_jobs_against_the_quota_that_its_children_leave():
    teams = (Queue("lab", 6 * GPU), Queue("red", 4 * GPU, parent="lab"))
    trace = trace_of([("a", 0, 10, 1, {"team": "lab"}), ("b", 0, 10, 1, {"team": "red"})])
    run = simulate(trace, Fleet((Cluster("c", (Node.uniform("n", 8),)),), teams), "fifo")
    assert {row["name"]: row["quota"] for row in digest(run).groups} == {"lab": 0.25, "red": 0.5}
