"""How long jobs wait under each policy. Every figure but the known answers is the median of five repeats."""

from operator import lt
from statistics import median, quantiles

from benchmarks.data import KNOWN_DELAYS, VENUS_TARGETS, submit_repeats
from benchmarks.output import span, table, target
from gpufleet.study.repeats import REPEAT_JITTER

BASELINES = ("greedy", "easy")
KEYS = ["mean_delay", "p99_delay", "max_delay", "large_job_mean_delay", "restarts"]
HEADER = ["Mean", "p99", "Worst", "32+ GPUs", "Restarts"]
_RANGE = "Range of the mean"


def known_answers(data, pool):
    runs = {case: pool.submit(data.replay, case[0], case[2], routing=case[1]) for case in KNOWN_DELAYS}
    worst = max(abs(run.result()["mean_delay"] - KNOWN_DELAYS[case]) for case, run in runs.items())
    target(f"largest error of the {len(runs)} known answers, in seconds", worst, "<=", 0.1)


def venus(data, pool):
    at_home = [(policy, "none") for policy in ("fifo", "sjf", "greedy", "easy", "qssf", "auto")]
    at_home += [(policy, stops) for stops in ("periodic", "all") for policy in ("tiresias", "srtf", "auto")]
    anywhere = [("greedy", "none"), ("easy", "none"), ("auto", "none"), ("tiresias", "all"), ("auto", "all")]
    cases = [(policy, "home", stops) for policy, stops in at_home] + [
        (policy, "any", stops) for policy, stops in anywhere
    ]
    found = _measure(data, pool, [("venus", *case) for case in cases])
    _print("Venus", found)
    for (routing, stops), limits in VENUS_TARGETS.items():
        for key, limit in limits.items():
            target(
                f"auto, {routing}, checkpoints {stops}, {key}", found["venus", "auto", routing, stops][key], "<=", limit
            )
    for routing in ("home", "any"):
        _against_baselines(found, "venus", routing, "none")
    _estimates(found)


def spread(data, pool):
    """Without checkpoints, five repeats are too few to rank two policies on Venus."""
    options = {"routing": "home", "checkpointable": "none", "jitter": REPEAT_JITTER}
    runs = {
        policy: [pool.submit(data.replay, "venus", policy, seed=seed, **options) for seed in range(25)]
        for policy in ("greedy", "auto")
    }
    means = {policy: [run.result()["mean_delay"] for run in each] for policy, each in runs.items()}
    rows = [[f"`{policy}`", *quantiles(each, n=4)] for policy, each in means.items()]
    table("Mean delay on Venus over seeds 0 to 24", ["Policy", "Lower quartile", "Median", "Upper quartile"], rows)
    print(f"`auto` has the lower mean for {sum(map(lt, means['auto'], means['greedy']))} of the seeds.")
    target("auto, median over 25 seeds", median(means["auto"]), "<=", 3000)


def other_traces(data, pool):
    settings = [("home", "none"), ("home", "all"), ("any", "none")]
    cases = [(policy, routing, "none") for policy in BASELINES for routing in ("home", "any")]
    cases += [("auto", *setting) for setting in settings]
    found = _measure(
        data, pool, [(name, *case) for name in ("itp", "philly") for case in sorted(cases, key=_by_routing)]
    )
    _print("ITP and Philly", found)
    for name in ("itp", "philly"):
        for routing, stops in settings:
            _against_baselines(found, name, routing, stops)
    _estimates(found)


def parts_of_auto(data, pool):
    parts = {
        ("home", "all"): [{}, {"order": "attained-service"}, {"room.moves": False}],
        ("home", "none"): [
            {},
            {"order": "arrival"},
            {"place.time": 0},
            {"order.large": 1, "reserve.large": 1},
            {"reserve": "none"},
        ],
        ("any", "none"): [{}, {"cluster": "none"}, {"reserve": "none"}],
    }
    runs = [
        (
            case,
            change,
            submit_repeats(pool, data, "venus", "auto", routing=case[0], checkpointable=case[1], settings=change),
        )
        for case, changes in parts.items()
        for change in changes
    ]
    rows = [[_spelt(change), *case, *_cells(medians())] for case, change, medians in runs]
    table("auto on Venus with one part changed", ["Change", "Routing", "Checkpoints", *HEADER, _RANGE], rows)


def defrags(data, pool):
    options = {"routing": "home", "checkpointable": "all"}
    cases = [("stbf", True, 0), ("defrags", True, 0), ("defrags", True, 60), ("defrags", False, 60)]
    runs = [
        submit_repeats(pool, data, "venus", p, clairvoyant=knows, restart_cost=cost, **options)
        for p, knows, cost in cases
    ]
    rows = [
        [policy, "known" if knows else "estimated", cost, *map(found.get, KEYS), f"{found['fragmentation']:.2%}"]
        for (policy, knows, cost), found in zip(cases, (medians() for medians in runs), strict=True)
    ]
    table("DeFragS on Venus at home", ["Policy", "Durations", "Restart cost", *HEADER, "Fragmentation"], rows)
    found = data.replay("venus", "defrags", clairvoyant=True, restart_cost=0, **options)
    print(f"With no jitter: {found['mean_delay']:,.0f} s, {found['fragmentation']:.2%}, {found['restarts']:,} moves.")
    target("Mean delay, share off 10,872 s", abs(found["mean_delay"] / 10_872 - 1), "<=", 0.03)
    target("Fragmentation, distance from 0.0247", abs(found["fragmentation"] - 0.0247), "<=", 0.0015)


def _measure(data, pool, cases):
    runs = {case: submit_repeats(pool, data, *case[:2], routing=case[2], checkpointable=case[3]) for case in cases}
    return {case: medians() for case, medians in runs.items()}


def _print(title, found):
    rows = [[*case, *_cells(each)] for case, each in found.items()]
    table(title, ["Trace", "Policy", "Routing", "Checkpoints", *HEADER, _RANGE], rows)


def _cells(found):
    return [*map(found.get, KEYS), span(found["range"])]


def _against_baselines(found, name, routing, stops):
    for policy in BASELINES:
        ours, theirs = found[name, "auto", routing, stops], found[name, policy, routing, "none"]
        for key in ("mean_delay", "large_job_mean_delay"):
            target(f"auto against {policy}, {name}, {routing}, checkpoints {stops}, {key}", ours[key], "<", theirs[key])


def _estimates(found):
    rows = [
        [
            name,
            f"{accuracy['median_factor']:.1f}",
            f"{accuracy['within_factor_2']:.0%}",
            f"{accuracy['inside_80_percent_interval']:.0%}",
        ]
        for (name, *case), each in found.items()
        if case == ["auto", "home", "none"] and (accuracy := each["estimates"])
    ]
    table("Estimates", ["Trace", "Median factor off", "Within a factor of 2", "Inside the 80% interval"], rows)


def _by_routing(case):
    return case[1] != "home"


def _spelt(change):
    return " ".join(f"`{key}={str(value).lower()}`" for key, value in change.items()) or "none"
