"""Random fleets, traces and options."""

from dataclasses import replace

from hypothesis import strategies as st

from gpufleet.model.cloud import Cloud, Instance, SpendingCap
from gpufleet.model.fleet import Cluster, Fabric, Fleet, Node, Queue
from gpufleet.model.units import CPU, DAY, GIB, GPU, HOUR, UNLIMITED

from support.build import PROFILES


@st.composite
def fabrics(draw, nodes):
    """Uneven leaves, few spines, parallel links, and failed links that leave spine 0 whole."""
    drawn = draw(st.lists(st.integers(0, 3), min_size=nodes, max_size=nodes))
    leaves = sorted(set(drawn))
    spines, links = draw(st.sampled_from([(1, 1), (2, 1), (4, 2), (8, 1), (8, 2), (16, 1)]))
    places = [(leaf, uplink) for leaf in range(len(leaves)) for uplink in range(links, spines * links)]
    failed = draw(st.sets(st.sampled_from(places), max_size=3)) if places else ()
    names = tuple(f"s{leaf}" for leaf in leaves)
    return Fabric(names, tuple(map(leaves.index, drawn)), spines, links, tuple(sorted(failed)))


_MACHINES = (
    Instance("one", 1, 3.0, 1.0, "A", 8 * CPU, 64 * GIB),
    Instance("eight", 8, 20.0, 7.0, "A"),
    Instance("spare", 4, None, 2.0, "B"),
)
_CLOUDS = (
    Cloud("plain", 2.5),
    Cloud("small", 2.0, 0.5, capacity=12, startup_time=90, billing_minimum=600, transfer_cost=1, spot_lifetime=2000),
    Cloud("shaped", instances=_MACHINES, startup_time=30, transfer_cost_per_gib=0.1, spot_lifetime=9000),
)
_CAPS = (None, SpendingCap(0, DAY), SpendingCap(60, 6 * HOUR, lease=900), SpendingCap(400, DAY))


@st.composite
def hybrids(draw):
    clouds = draw(st.lists(st.sampled_from(_CLOUDS), min_size=1, unique=True))
    return replace(draw(fleets()), clouds=tuple(clouds), spending_cap=draw(st.sampled_from(_CAPS)))


@st.composite
def fleets(draw, teams=True, wired=True):
    def node(name):
        return Node.uniform(
            name,
            draw(st.sampled_from([8, 8, 8, 4, 4, 6, 2, 0])),
            draw(st.sampled_from(["A", "A", "B"])),
            draw(st.sampled_from([UNLIMITED, 32 * CPU, 12 * CPU])),
            draw(st.sampled_from([UNLIMITED, 64 * GIB])),
        )

    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    clusters = [Cluster(f"c{c}", tuple(node(f"n{n}") for n in range(count))) for c, count in enumerate(sizes)]
    clusters[0] = Cluster("c0", (*clusters[0].nodes, Node.uniform("last", 8, "A")))
    if wired and draw(st.booleans()):
        nodes = (*clusters[0].nodes, *(Node.uniform(f"more{n}", 8, "A") for n in range(draw(st.integers(0, 3)))))
        clusters[0] = Cluster("c0", nodes, draw(fabrics(len(nodes))))
    quotas = [(), (Queue("red", 8 * GPU, 16 * GPU), Queue("blue", 4 * GPU, weight=2))]
    return Fleet(tuple(clusters), draw(st.sampled_from(quotas)) if teams else ())


@st.composite
def job_lists(draw, most=40):
    """Hypothesis draws a seed: its own choices lean to small, alike values, which never fill a fleet."""
    random = draw(st.randoms(use_true_random=True))
    jobs, time = [], 0
    for number in range(draw(st.sampled_from([most, most, most // 2, 3]))):
        time += random.choice([0, 0, 1, 40, 300, 2000]) if number else 0
        workers = random.choice([0, 0, 0, 0, 1, 2, 3])
        each = random.choice([0, 0.25, 0.5, 1, 2, 4] if workers else [0, 0.3, 0.5, 1, 1, 1, 2, 3, 4, 7, 8, 8, 12, 16])
        gpus = each * max(workers, 1)
        gpus = gpus if gpus < 1 or gpus == int(gpus) else max(workers, 1)
        duration = random.choice([0, 10, 100.5, 1000, 3000, 20000, 90000])
        jobs.append(
            {
                "job_id": f"j{number}",
                "submit_time": time,
                "duration": float(duration),
                "gpus": float(gpus),
                "workers": workers,
                "cpus": random.choice([0, 0, 1, 6, 20]),
                "memory": random.choice([0, 0, 8, 40]),
                "gpu_type": random.choice([None, None, None, "A", "B", "A|B"]),
                "cluster": random.choice(["c0", "c0", "c1"]) if number else "c0",
                "allowed_clusters": random.choice([None, None, None, "c0", "c1|c2"]),
                "user": random.choice("uvw"),
                "team": random.choice(["red", "blue", None]),
                "priority": random.choice([0, 0, 0, 1, -1]),
                "time_limit": random.choice([None, None, 3000]),
                "checkpointable": random.random() < 0.7,
                "comm_share": random.choice([0.0, 0.1, 0.5, 1.0]),
                "collective": random.choice(["ring", "halving-doubling", "all-to-all"]),
                "network": random.choice([None, None, None, None, "leaf", "isolated"]),
                "profile": random.choice([None, "flat", "flat", "linear", "huge"]),
                "may_burst": random.random() < 0.9,
                "data_gib": random.choice([0, 0, 20]),
            }
        )
    return jobs


options = st.fixed_dictionaries(
    {
        "routing": st.sampled_from(["any", "home"]),
        "restart_cost": st.sampled_from([60, 0]),
        "profiles": st.sampled_from([PROFILES, None]),
        "delay_budget": st.sampled_from([0.05, 0, 1]),
        "seed": st.integers(0, 9),
        "settings": st.sampled_from([{}, {}, {"share": "recent-use"}, {"walk.skip": True}, {"walk.skip": False}]),
    }
)
