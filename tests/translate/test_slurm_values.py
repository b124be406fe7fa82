import pytest

from gpufleet.formats.hosts import expand_hosts
from gpufleet.model.fleet import Node
from gpufleet.model.units import GIB, GPU, UNLIMITED
from gpufleet.translate.slurm import values as slurm
from gpufleet.translate.slurm.jobs import task_groups
from gpufleet.translate.slurm.nodes import node_from_record


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("billing=2,cpu=2,gres/gpu:h100=16,gres/gpu=16,mem=2G,node=2", (16, ("h100",), 2, 2 * GIB, 2, ())),
        ("gres/gpu:a100=1,gres/gpu:h100=2", (3, ("a100", "h100"), 0, 0, 0, ())),
        ("cpu=2K,gres/gpumem=80G,gres/gpuutil=97,mem=1.50T", (0, (), 2048, 1536 * GIB, 0, ())),
        ("gres/gpu=1,gres/shard=4,license/x=1,mem=5000", (1, (), 0, 5000 * 2**20, 0, ("shard",), 4)),
        ("(null)", (0, (), 0, 0, 0, ())),
    ],
)
def test_tres(text, expected):
    assert slurm.parse_tres(text) == slurm.Tres(*expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu:h100:4(IDX:0-2,7)", {"h100": 4}),
        ("gpu:8(S:0,1),shard:64,gpumem:80G", {"": 8}),
        ("gpu:a100:2,gpu:1g.10gb:7,gpu:a100:2", {"a100": 4, "1g.10gb": 7}),
        ("gpu:(null):0(IDX:N/A)", {"": 0}),
        ("gpu:4090:8", {"4090": 8}),
        ("gres:gpu:2", {"": 2}),
        ("gres/gpu:h100=2", {"h100": 2}),
        ("gres/gpu:h100", {"h100": 1}),
        ("gpu:tesla:no_consume:1", {"tesla": 1}),
        ("N/A", {}),
    ],
)
def test_gres(text, expected):
    assert slurm.parse_gres(text) == expected


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"1:07": 67, "01:00:04": 3604, "2-00:00:01": 172801, "1-12": 129600, "1-01:30": 91800, "30": 1800}.items(),
)
def test_durations(text, seconds):
    assert slurm.parse_duration(text) == seconds


def test_words_for_no_duration():
    assert {slurm.parse_duration(word) for word in ("UNLIMITED", "Partition_Limit", "INVALID", "")} == {None}


def test_records_on_one_line_or_many():
    text = (
        "NodeName=gpu1 Arch=x86_64 CoresPerSocket=32\n   CPUAlloc=0 CPUEfctv=62 CPUTot=64\n   Gres=gpu:h100:8\n"
        "   OS=Linux 6.1 #1 SMP\n   RealMemory=2048 MemSpecLimit=1024\n   CfgTRES=cpu=64,mem=2G\n   AllocTRES=\n"
        "   Reason=Xid 79 Gres=gone [root@2026-01-01T00:00:00]\n\n"
        "NodeName=login CPUTot=4 Gres=(null) RealMemory=1\n"
    )
    first, second = slurm.parse_records(text, "NodeName")
    assert (first["OS"], first["CfgTRES"], first["AllocTRES"]) == ("Linux 6.1 #1 SMP", "cpu=64,mem=2G", "")
    assert node_from_record(first) == Node.uniform("gpu1", 8, "h100", 62_000, GIB)
    assert node_from_record(second) == Node.uniform("login", 0, "", 4000, UNLIMITED)


def test_host_lists_expand_within_a_limit():
    assert expand_hosts("a[08-09,11]x[1-2],b") == ["a08x1", "a08x2", "a09x1", "a09x2", "a11x1", "a11x2", "b"]
    with pytest.raises(ValueError, match="over 1,000,000 names"):
        expand_hosts("a[1-9999]b[1-9999]c[1-9999]")


def test_a_node_keeps_each_type_of_gpu():
    node = node_from_record({"NodeName": "n", "Gres": "gpu:a100:2(S:0),gpu:v100:1(S:1)"})
    assert [device.type for device in node.devices] == ["a100", "a100", "v100"]
    with pytest.raises(ValueError, match="cannot have that many GPUs"):
        node_from_record({"NodeName": "n", "Gres": "gpu:999999999999"})


@pytest.mark.parametrize(
    ("tres", "per_task", "gpus"),
    [
        ("gres/gpu=4,node=2", 1, [2, 2]),
        ("gres/gpu=10,node=3", 1, [4, 3, 3]),
        ("gres/gpu=9,node=2", 3, [6, 3]),
        ("cpu=4,node=2", 1, [0, 0]),
    ],
)
def test_a_job_has_one_task_on_each_of_its_nodes(tres, per_task, gpus):
    groups = task_groups(slurm.parse_tres(tres), per_task)
    assert [group.gpus // GPU for group in groups for _ in range(group.count)] == gpus
    assert all(group.spread for group in groups)
