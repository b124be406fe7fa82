"""The network stages in the pass and in whole replays."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import InputError, read_fleet, read_run, simulate, why
from gpufleet.model.fleet import Cluster, Fabric, Fleet, Node
from gpufleet.model.job import COLLECTIVES
from gpufleet.model.reason import Cause
from gpufleet.replay.network import cross_leaf_runs
from gpufleet.scheduler.features.link_speeds import LinkSpeeds

from support.build import column, fleet_of, trace_of, write
from support.invariants import check_run
from support.strategies import fabrics
from support.world import Move, Reject, Start, Stop, World

PAIRS = {"nodes_per_leaf": 2, "spines": 16}
SINGLES = {"nodes_per_leaf": 1, "spines": 8}


def assert_no_two_flows_meet(run):
    """From the stored routes alone: no link has two flows in a step, or flows of two jobs at a time."""
    held = []
    for each in cross_leaf_runs(run.fleet, run.jobs, run.allocations, run.routes):
        traffic, fabric, used = each.wiring.traffic, each.wiring.fabric, set()
        up, down = each.wiring.paths()
        assert each.wiring.cells.routed == "patched" or (up // fabric.links == down // fabric.links).all()
        for ranks, uplinks in ((traffic.source, up), (traffic.target, down)):
            links = [
                (each.wiring.leaves[leaf], uplink) for leaf, uplink in zip(traffic.leaf[ranks], uplinks, strict=True)
            ]
            assert max(Counter(zip(traffic.step, links, strict=True)).values()) == 1
            used.update(links)
        assert not used & set(fabric.failed)
        assert not any(used & theirs for end, theirs in held if end > each.start)
        held.append((each.end, used))
    assert run.jobs["slowdown_seconds"].sum() == 0


@pytest.mark.parametrize("policy", ["vclos", "ocs-vclos"])
@pytest.mark.parametrize("collective", COLLECTIVES)
def test_isolation_holds_for_every_size_of_job(policy, collective):
    jobs = [(f"j{gpus}", 0, 100 + 37 * gpus % 101, gpus) for gpus in [*range(1, 65), 72, 88, 96, 128]]
    fleet = fleet_of([8] * 18, fabric={"nodes_per_leaf": 3, "spines": 12, "links": 2})
    run = simulate(trace_of(jobs), fleet, policy, comm_share=1, collective=collective, settings={"walk.skip": True})
    assert run.summary["jobs"]["finished"] == len(jobs)
    assert len(run.routes) >= 44
    assert_no_two_flows_meet(run)


@given(st.sampled_from(["vclos", "ocs-vclos"]), fabrics(10), st.randoms(use_true_random=True))
def test_isolation_holds_on_any_fabric(policy, fabric, random):
    nodes = tuple(Node.uniform(f"n{index}", random.choice([4, 4, 2, 8])) for index in range(10))
    jobs = [
        (f"j{n}", 10 * n, random.randint(1, 300), gpus, {"collective": random.choice(COLLECTIVES), "workers": workers})
        for n in range(20)
        for workers in [random.choice([0, 0, 3, 8])]
        for gpus in [workers * random.choice([1, 2, 0.5 if workers == 8 else 1]) or random.randint(1, 24)]
    ]
    run = simulate(trace_of(jobs), Fleet((Cluster("c", nodes, fabric),)), policy, comm_share=1)
    check_run(run)
    assert_no_two_flows_meet(run)


def test_speeds_change_as_other_jobs_come_and_go():
    # Each job has one flow each way between the leaves, and there is one link.
    jobs = [("long", 0, 1000, 2, {"workers": 2}), ("short", 100, 200, 2, {"workers": 2})]
    fleet = Fleet((Cluster("c", tuple(fleet_of([1] * 4).nodes), Fabric(("a", "b"), (0, 1, 0, 1), spines=1)),))
    run = simulate(trace_of(jobs), fleet, "fifo", comm_share=0.5, out="out", report=False)
    assert column(run, "end_time") == pytest.approx({"long": 1100, "short": 400})
    assert column(run, "slowdown_seconds") == pytest.approx({"long": 100, "short": 100})
    assert (run.summary["mean_wait"], run.summary["mean_slowdown"]) == (0, 100)
    flows = pytest.approx((1100 + 300) / 1100, abs=1e-5)  # the jobs came in a burst, so the mean is until the last end
    assert run.links.select("mean_up", "mean_down", "peak").rows() == [(flows, flows, 2)] * 2
    assert [step["event"] for step in why("long", "out")["story"]][2:] == ["slowed", "sped up", "finished"]
    assert read_run("out").routes.equals(run.routes)


def test_only_jobs_on_changed_links_are_looked_at():
    world = World([8] * 6, "source-routing", fabric={"nodes_per_leaf": 1, "spines": 4})
    for name in "ab":
        world.submit(name, 16, comm_share=0.5)
    world.step()
    world.state.ledger.release(world.state.entries["a"].allocation)
    links = world.state.ledger.clusters["n"].links
    assert [entry.job.id for entry in world.state.find(LinkSpeeds).senders_on(links, links.touched)] == ["a"]


def test_vclos_waits_for_links_and_says_so_where_ocs_patches_them():
    failed = {
        "nodes_per_leaf": 1,
        "spines": 16,
        "failed": (*((0, u) for u in range(7)), *((1, u) for u in range(9, 16))),
    }
    for policy in ("vclos", "ocs-vclos"):
        world = World([8] * 3, policy, fabric=failed)
        world.running(other=(8, "n2"))
        world.submit("gang", 16)
        assert world.step() == []
        assert world.cause("gang") is (Cause.NETWORK if policy == "vclos" else Cause.DRAINING)
    assert world.step(after=1) == [Start("gang", "n0 n1")]


def test_vclos_takes_the_fullest_leaf_that_fits_and_then_the_largest_parts():
    world = World([8] * 12, "vclos", fabric={"nodes_per_leaf": 3, "spines": 24})
    world.running(a=(8, "n3"))
    world.submit("two", 16)
    world.submit("six", 48)
    assert world.step() == [Start("two", "n4 n5"), Start("six", "n0 n1 n2 n6 n7 n8")]


@pytest.mark.parametrize("policy", ["fifo", "auto", "vclos"])
def test_a_requirement_that_the_fabric_can_never_meet_is_rejected(policy):
    world = World([8] * 4, policy, fabric={"nodes_per_leaf": 2, "spines": 4})
    world.submit("near", 24, network="leaf")
    world.submit("alone", 32, network="isolated")
    assert world.step() == [
        Reject("near", "can never fit: no cluster that it may use can give 24 GPUs on one leaf"),
        Reject("alone", "can never fit: no cluster that it may use can give 32 GPUs links of their own"),
    ]


def test_a_job_stays_within_one_leaf_after_preemption():
    world = World([8] * 4, "auto", fabric=PAIRS)
    world.submit("near", 16, network="leaf", checkpointable=True)
    assert world.step() == [Start("near", "n0 n1")]
    world.running(pin=(8, "n2"), other=(8, "n3"))
    world.submit("urgent", 8, priority=1)
    assert world.step(after=600) == [Stop("near")]
    world.step()
    world.finish("other")
    assert world.step(after=600) == []  # two nodes are free, on two leaves
    assert world.cause("near") is Cause.NETWORK
    world.finish("pin")
    assert world.step(after=600) == [Start("near", "n2 n3")]


def test_a_job_stays_within_one_leaf_after_a_move():
    world = World([8] * 6, "auto", fabric=PAIRS)
    world.running(a=(8, "n2"), b=(8, "n3"), c=(8, "n4"), d=(8, "n5"))
    world.submit("near", 8, workers=2, network="leaf", checkpointable=True)
    assert world.step() == [Start("near", "n0 n0")]
    world.finish("a", "c", "d")
    world.step(after=600)
    world.running(e=(4, "n2"), f=(4, "n4"), g=(4, "n5"))
    world.submit("wide", 16, network="leaf")
    assert world.step(after=1) == [Move("near", "n4 n5")]
    assert world.step() == [Start("wide", "n0 n1"), Start("near", "n4 n5")]
    world.assert_settled()


def test_victims_for_a_one_leaf_job_come_from_one_leaf():
    world = World([8] * 4, "auto", fabric=PAIRS)
    world.running(a=(8, "n0"), c=(8, "n2"), d=(8, "n3"), checkpointable=True)
    world.running(b=(8, "n1"))
    world.submit("near", 16, network="leaf", priority=1)
    assert sorted(world.step(), key=str) == [Stop("c"), Stop("d")]


@pytest.mark.parametrize(("blocker_lasts", "waits"), [(700, True), (500_000, False)])
def test_auto_waits_for_a_leaf_only_if_that_costs_less_than_sharing(blocker_lasts, waits):
    world = World([8] * 4, "auto", clairvoyant=True, fabric={"nodes_per_leaf": 2, "spines": 2})
    world.running(a=(8, "n0"), b=(8, "n2"), duration=blocker_lasts)
    world.submit("gang", 16, comm_share=0.3, duration=10_000)
    assert world.step() == ([] if waits else [Start("gang", "n1 n3")])


def test_auto_takes_other_nodes_to_keep_off_a_neighbours_links():
    world = World([8] * 8, "auto", fabric={"nodes_per_leaf": 2, "spines": 8})
    world.running(a=(8, "n1"), b=(8, "n3"), c=(8, "n4"), d=(8, "n5"), e=(8, "n6"), f=(8, "n7"))
    world.submit("first", 16, comm_share=0.3)
    assert sorted(world.step()[0].on.split()) == ["n0", "n2"]
    world.finish("a", "c", "e")
    world.submit("second", 16, comm_share=0.3)
    assert sorted(world.step()[0].on.split()) == ["n4", "n6"]
    assert {entry.speed for entry in world.state.entries.values()} == {1}


def test_mix_follows_the_seed_and_the_stated_shares():
    trace, fleet = trace_of([(n, n, 1, 8 if n else 3) for n in range(3000)]), fleet_of([8])
    drawn = [simulate(trace, fleet, "fifo", collective="mix", seed=seed).jobs["collective"] for seed in (0, 0, 1)]
    assert drawn[0].equals(drawn[1])
    assert not drawn[0].equals(drawn[2])
    assert drawn[0][0] == drawn[2][0] == "ring"
    shares = {name: count / 3000 for name, count in Counter(drawn[0]).items()}
    assert shares == pytest.approx({"halving-doubling": 0.5, "all-to-all": 0.3, "ring": 0.2}, abs=0.03)


def test_a_traces_own_columns_outrank_the_options():
    trace = write(
        "t.csv", "submit_time,duration,gpus,Comm Share,collective\n0,1,8,35%,All_to_all\n0,1,8,,\n0,1,8,0,ring"
    )
    jobs = simulate(trace, fleet_of([8], fabric=SINGLES), comm_share=0.1, collective="halving-doubling").jobs
    assert jobs.select("comm_share", "collective").rows() == [
        (0.35, "all-to-all"),
        (0.1, "halving-doubling"),
        (0, "ring"),
    ]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("comm_share", "35", "between 0 and 1"),
        ("collective", "tree", "one of: ring"),
        ("network", "x", "leaf, isolated"),
    ],
)
def test_a_wrong_cell_is_named(name, value, message):
    with pytest.raises(InputError, match=f"line 2: {name} is '{value}'.*{message}"):
        simulate(write("t.csv", f"submit_time,duration,gpus,{name}\n0,1,8,{value}"), fleet_of([8]))


@pytest.mark.parametrize(
    ("failed", "message"),
    [
        ("[{leaf: leaf0, spine: 0}, {leaf: leaf1, spine: 1}]", "no spine is left between leaf0 and leaf1"),
        ("[{leaf: leaf2, spine: 0}, {leaf: leaf2, spine: 1}]", "no spine is left between leaf2 and leaf0"),
        ("[{leaf: laef1, spine: 0}]", "no leaf 'laef1'. Did you mean 'leaf1'"),
        ("[{leaf: leaf1, spine: 2}]", "Spines go from 0 to 1"),
    ],
)
def test_impossible_failures_are_named(failed, message):
    fabric = f"{{nodes_per_leaf: 1, spines: 2, failed: {failed}}}"
    with pytest.raises(InputError, match=message):
        read_fleet(write("f.yaml", f"clusters: [{{name: c, nodes: [{{count: 3, gpus: 8}}], fabric: {fabric}}}]"))
