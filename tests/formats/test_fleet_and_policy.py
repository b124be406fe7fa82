import pytest
from hypothesis import given

from gpufleet import InputError, read_fleet, simulate
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.model.fleet import Node, Queue
from gpufleet.model.units import CPU, GIB, GPU

from support.build import fleet_of, trace_of, write
from support.strategies import fleets, hybrids


def test_a_fleet_file():
    text = """
    version: 1
    clusters:
      - name: 007
        nodes:
          - &big {count: 2, gpus: 8, gpu_type: 4090, cpus: 192, memory: 2Ti}
          - {names: "gpu[09-10]", gpus: 4}
          - {<<: *big, count: 1, cpus: 0.5}
    teams:
      - {name: no, quota: 8, limit: 12.5}
    """
    fleet = read_fleet(write("f.yaml", text))
    assert [node.name for node in fleet.nodes] == ["007-0", "007-1", "gpu09", "gpu10", "007-4"]
    assert fleet.nodes[-1] == Node.uniform("007-4", 8, "4090", CPU // 2, 2048 * GIB)
    assert fleet.queues == (Queue("no", 8 * GPU, 12_500),)


@given(fleets() | hybrids())
def test_a_written_fleet_reads_back_the_same(fleet):
    assert read_fleet(write("f.yaml", fleet_as_yaml(fleet))) == fleet


def pool(text):
    return f"clusters:\n  - name: a\n    nodes:\n      - {{{text}}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pool("count: 2, gpu: 8"), "f.yaml, line 4: clusters[0].nodes[0].gpu: unknown key. Did you mean 'gpus'?"),
        ("clustres: []", "line 1: clustres: unknown key. Did you mean 'clusters'?"),
        (pool("count: -2, gpus: 8"), "line 4: clusters[0].nodes[0].count: cannot be '-2'."),
        (pool("count: 2, gpus: 8, cpus: .inf"), "cpus: cannot be '.inf'."),
        (pool("count: 2, gpus: 8, memory: lots"), "Write a size such as 64Gi"),
        (pool("count: 2, gpus: 8, gpus: 4"), "this key appears twice"),
        (pool("gpus: 8"), "give the pool a count, or names"),
        (pool("count: 3, names: [x, y], gpus: 8"), "there are 2 names"),
        (pool("names: [x, x], gpus: 8"), "two nodes are named 'x'"),
        (pool("names: 'x[1-', gpus: 8"), "a host list such as gpu[01-16]"),
        (pool("count: 2, gpus: 0"), "the fleet has no GPUs"),
        (pool("count: 2, gpus: 8") + "  - {name: a, nodes: []}", "line 5: clusters[1].name: another cluster"),
        (pool("count: 2, gpus: 8") + "teams: [{name: t, quota: 8, limit: 4}]", "it is below the quota of 8"),
        ("version: 2\n" + pool("count: 2, gpus: 8"), "line 1: version: this gpufleet reads version 1"),
        ("clusters: [", "Check the indentation, quotes and brackets."),
        ("clusters: &a [*a]", "nests more than 100 levels deep"),
        ("just words", "expected keys with values"),
        ("# only a comment", "expected keys with values"),
    ],
)
def test_a_wrong_fleet_is_refused_with_its_line(text, message):
    with pytest.raises(InputError) as refusal:
        read_fleet(write("f.yaml", text))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("row", "message"),
    [("b,n/a,1024,8,T4", "line 3: cpu_milli is 'n/a'. Write a number."), ("Total,5000,4096,16,", "That is no node.")],
)
def test_a_wrong_node_list_is_refused_with_its_line(row, message):
    with pytest.raises(InputError) as refusal:
        read_fleet(write("nodes.csv", f"sn,cpu_milli,memory_mib,gpu,model\na,1000,1024,8,T4\n{row}"))
    assert message in str(refusal.value)


def test_a_node_list_may_have_units_and_totals():
    clean = read_fleet(write("nodes.csv", "node,gpus,memory\na,8,1Gi\nb,4,2Gi\n"))
    assert read_fleet(write("nodes.csv", "node,gpus,memory\n,count,MiB\na,8,1024\nb,4,2048\nTotal,12,3072")) == clean


def replay(policy, **settings):
    return simulate(trace_of([("a", 0, 5, 1)]), fleet_of([8]), policy, settings=settings).summary


def test_a_policy_file_changes_a_preset_and_set_changes_the_file():
    text = """
    version: 1
    base: easy
    stages:
      order: {use: attained-service, thresholds: [5, 9]}
      reserve: {quantile: 0.5}
    """
    summary = replay(write("mine.yaml", text), **{"walk.depth": "7"})
    assert summary["policy"] == "mine"
    assert summary["stages"]["order"] == {"use": "attained-service", "thresholds": (5, 9)}
    assert summary["stages"]["reserve"] == {"use": "backfill", "quantile": 0.5}
    assert summary["stages"]["walk"] == {"use": "in-order", "skip": True, "depth": 7, "breadth": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: fifi", "p.yaml, line 1: base: Unknown policy 'fifi'. Did you mean 'fifo'?"),
        ("stages:\n  ordr: shortest", "line 2: stages.ordr: Unknown step 'ordr'. Did you mean 'order'?"),
        ("stages:\n  place: none", "line 2: stages.place: Unknown place stage 'none'."),
        ("stages:\n  walk:\n    skp: true", "line 3: stages.walk.skp: The walk stage 'in-order' has no setting 'skp'."),
        ("stages:\n  walk: {depth: 0}", "Setting walk.depth cannot be '0'."),
    ],
)
def test_a_wrong_policy_file_is_refused_with_its_line(text, message):
    with pytest.raises(InputError) as refusal:
        replay(write("p.yaml", text))
    assert message in str(refusal.value)


REAL_SITE = """
clusters:
  - name: a
    nodes:
      - {count: 2, gpus: 3, gpu_type: [A100, T4, A100], labels: {pool: 1}, domains: {block: b, rack: r1}}
      - {count: 1, gpus: 3, gpu_type: A100, domains: {block: b, rack: r2}}
teams: [{name: lab, quota: 4, node_selector: {pool: 1}}, {name: vision, parent: lab}]
"""


def test_devices_labels_domains_and_the_tree_of_teams_are_read_and_written_back():
    fleet = read_fleet(write("fleet.yaml", REAL_SITE))
    node = fleet.nodes[0]
    assert [device.type for device in node.devices] == ["A100", "T4", "A100"]
    assert (node.labels, node.domains) == ((("pool", "1"),), (("block", "b"), ("rack", "r1")))
    assert fleet.queues == (Queue("lab", 4 * GPU, node_selector=(("pool", "1"),)), Queue("vision", parent="lab"))
    assert read_fleet(write("again.yaml", fleet_as_yaml(fleet))) == fleet


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("A100, T4, A100", "A100, T4", "line 5.*2 types are listed"),
        ("parent: lab", "parent: lub", "no team is named 'lub'. Did you mean 'lab'"),
        ("quota: 4", "parent: vision", "the parents form a loop: lab, vision, lab"),
    ],
)
def test_a_mistake_in_devices_or_parents_is_named(old, new, message):
    with pytest.raises(InputError, match=message):
        read_fleet(write("fleet.yaml", REAL_SITE.replace(old, new)))
