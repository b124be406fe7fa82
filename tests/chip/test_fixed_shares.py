"""GPUs on which a job's share cannot change: MPS and MIG, as the service has them."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import InputError, read_fleet, simulate
from gpufleet.formats.fleet.file import fleet_as_yaml
from gpufleet.model.decisions import Repartition, SetMigLayout, Start
from gpufleet.model.events import Adopted, Finished, Stopped
from gpufleet.model.sharing import Sharing
from gpufleet.model.units import GIB, GPU
from gpufleet.scheduler.snapshot import Snapshot

from support.build import PROFILES, trace_of, write
from support.invariants import check_ledger, check_run
from support.shared_gpus import Cards


def test_a_job_on_the_last_gpu_leaves_room_and_keeps_its_share():
    cards = Cards("mps", gpus=2)
    cards.submit(a="flat")
    cards.submit(b="flat")
    cards.submit(c="linear")
    assert cards.percentages() == {"a": 100, "b": 50, "c": 50}
    assert cards.step(Finished("b")) == {}
    cards.submit(d="flat")
    assert cards.percentages() == {"a": 100, "c": 50, "d": 50}


def test_jobs_that_start_together_get_the_best_split_and_all_the_memory():
    cards = Cards("mps")
    cards.submit(a="flat", b="linear")
    assert cards.shares["a"].share < 300
    assert cards.shares["a"].share + cards.shares["b"].share == GPU
    assert sum(share.memory for share in cards.shares.values()) == pytest.approx(40 * GIB)


def test_memory_that_was_given_out_is_not_given_again():
    cards = Cards("mps")
    cards.submit(a="flat")
    cards.submit(b="huge")
    assert (cards.shares["a"].memory, list(cards.running)) == (20 * GIB, ["a"])


@pytest.mark.parametrize(
    ("sharing", "settings", "together"),
    [("mps", {}, False), ("mps", {"split.mix_users": True}, True), ("mig", {}, True), ("none", {}, False)],
)
def test_users_share_a_card_only_through_mig_unless_told_otherwise(sharing, settings, together):
    cards = Cards(sharing, settings=settings)
    cards.submit(a="flat", user="ann")
    cards.submit(b="flat", user="bob")
    assert ("b" in cards.running) == together


@pytest.mark.parametrize("labels", [{"team": "other"}, {"may_share": False}])
def test_no_sharing_under_mps_across_namespaces_or_for_a_job_that_must_be_left_alone(labels):
    cards = Cards("mps")
    cards.submit(a="flat")
    cards.submit(b="flat", labels=labels)
    assert list(cards.running) == ["a"]


def test_a_layout_changes_only_on_an_empty_card():
    cards = Cards("mig")
    cards.submit(a="flat")
    assert [(each.profile, each.start) for each in cards.layouts[0]] == [("4g.20gb", 0), ("3g.20gb", 4)]
    cards.submit(b="linear")
    assert [share.instance.profile for share in cards.shares.values()] == ["3g.20gb", "4g.20gb"]
    cards.submit(c="")
    assert SetMigLayout not in cards.step(Finished("a"))
    assert cards.step(Finished("b"))[SetMigLayout] == [SetMigLayout(0, 0, ())]
    assert cards.percentages() == {"c": 100}


def test_a_layout_is_set_again_after_a_start_that_failed():
    cards = Cards("mig")
    cards.submit(a="flat")
    assert SetMigLayout in cards.step(Stopped("a"))


@pytest.mark.parametrize("sharing", ["mps", "mig"])
def test_shares_outlast_the_scheduler(sharing):
    old, new = Cards(sharing), Cards(sharing)
    old.submit(a="flat", b="linear")
    adopted = [Adopted(old.jobs[job], held, 0.0, share=old.shares[job]) for job, held in old.running.items()]
    assert not {Repartition, SetMigLayout} & set(new.step(*adopted))
    forecast = Snapshot(old.scheduler, 1.0).scheduler()
    assert not any(isinstance(each, Repartition) for each in forecast.step(1.0))
    for cards in (old, new):
        cards.step(Finished("a"))
        cards.submit(c="flat")
    assert new.shares["c"] == old.shares["c"]


@given(st.integers(0, 10**6))
def test_no_card_is_ever_given_out_twice(seed):
    draw = random.Random(seed)
    settings = {"split.most": draw.choice([2, 3, 7]), "walk.skip": True}
    cards = Cards(draw.choice(["mps", "mig"]), 2, draw.choice(["max-sm", "even-split", "auto"]), settings)
    for number in range(25):
        if cards.running and draw.random() < 0.45:
            cards.step(draw.choice([Finished, Finished, Stopped])(draw.choice(list(cards.running))))
        else:
            jobs = {
                f"j{number}-{each}": draw.choice(["flat", "linear", "huge", ""]) for each in range(draw.randint(1, 2))
            }
            gpus = draw.choice([GPU, GPU, 200]) if all(jobs.values()) else GPU
            cards.submit(**jobs, user=draw.choice("uv"), gpus=gpus)
        check_ledger(cards.scheduler.state.ledger)
        cards.check()


def test_a_replay_keeps_the_rules_that_the_fleet_file_gives():
    fleet = read_fleet(
        write("f.yaml", "clusters: [{name: c, nodes: [{count: 1, gpus: 1, gpu_type: A100, sharing: MPS}]}]")
    )
    jobs = [("a", 0, 1000, 1, {"profile": "flat"}), ("b", 10, 100, 1, {"profile": "linear"})]
    run = simulate(trace_of(jobs), fleet, "max-sm", profiles=PROFILES)
    check_run(run)
    assert run.shares.select("job_id", "share").rows() == [("a", 0.5), ("b", 0.5)]


def test_each_card_may_have_its_own_way():
    text = "clusters: [{name: c, nodes: [{count: 1, gpus: 2, gpu_type: %s, sharing: %s}]}]"
    fleet = read_fleet(write("f.yaml", text % ("H100", "[mig, none]")))
    assert [device.sharing for device in fleet.nodes[0].devices] == [Sharing.MIG, Sharing.NONE]
    assert read_fleet(write("again.yaml", fleet_as_yaml(fleet))) == fleet
    for gpu_type, sharing, message in [
        ("V100", "mig", "known only for a100-40gb"),
        ("H100", "[mig, mig, mig]", "one for each of 2"),
        ("H100", "migg", "'mps'"),
    ]:
        with pytest.raises(InputError, match=message):
            read_fleet(write("f.yaml", text % (gpu_type, sharing)))


def test_a_start_comes_with_its_share():
    decisions = Cards("mps").submit(a="flat")
    assert [each.job for each in decisions[Start]] == [each.job for each in decisions[Repartition]] == ["a"]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("policy", "settings"), [("auto", {}), ("srtf", {"split": "max-sm", "split.most": 3})])
def test_shares_stay_fixed_among_gangs_fractions_stops_and_failures(policy, settings, seed):
    draw = random.Random(seed)
    pool = "{count: 2, gpus: 4, gpu_type: A100, sharing: [mps, mps, mig, none]}"
    fleet = read_fleet(write("f.yaml", f"clusters: [{{name: c, nodes: [{pool}]}}]"))
    jobs = [
        (
            f"j{number}",
            200 * number,
            draw.choice([100, 2000, 20_000]),
            draw.choice([0.25, 0.5, 1, 1, 1, 1, 4]),
            {
                "profile": draw.choice([None, "flat", "flat", "linear", "huge"]),
                "user": draw.choice("uv"),
                "priority": draw.choice([0, 0, 1]),
                "checkpointable": draw.random() < 0.7,
            },
        )
        for number in range(60)
    ]
    run = simulate(trace_of(jobs), fleet, policy, profiles=PROFILES, settings=settings, node_mtbf=50_000, seed=seed)
    check_run(run)
    assert run.shares["share"].min() < 1
    assert not run.shares.select("job_id", "run").is_duplicated().any()
