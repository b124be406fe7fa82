"""Small seeded workloads that between them use every feature. This needs none of the tools of the tests."""

from pathlib import Path
from random import Random

PROFILES = Path(__file__).parents[1] / "support" / "profiles.csv"

EAST = {
    "name": "east",
    "nodes": [
        {"count": 4, "gpus": 8, "gpu_type": "A", "cpus": 64, "memory": "512Gi"},
        {"count": 2, "gpus": 4, "gpu_type": "B", "cpus": 24, "memory": "128Gi"},
    ],
}
WEST = {"name": "west", "nodes": [{"count": 2, "gpus": 8, "gpu_type": "B"}, {"count": 1, "gpus": 0, "cpus": 32}]}
WIRED = {
    "name": "east",
    "nodes": [{"count": 8, "gpus": 8, "gpu_type": "A", "cpus": 64}],
    "fabric": {"nodes_per_leaf": 2, "spines": 8},
}
LARGE = {"name": "east", "nodes": [{"count": 260, "gpus": 2, "gpu_type": "A"}]}
TEAMS = [{"name": "red", "quota": 16, "limit": 40}, {"name": "blue", "quota": 24, "weight": 2}]
CLOUDS = [
    {"name": "plain", "price_per_gpu_hour": 2.5, "capacity": 24},
    {
        "name": "spot",
        "price_per_gpu_hour": 3,
        "spot_price_per_gpu_hour": 1,
        "spot_lifetime": 4000,
        "startup_time": 90,
        "billing_minimum": 600,
        "transfer_cost": 1,
    },
]
CAP = {"amount": 300, "period": 86400}

# Each is a fleet, the options, and how many times larger than usual the jobs of several GPUs are.
WORKLOADS = {
    "two-clusters": ({"clusters": [EAST, WEST]}, {}, 1),
    "home-with-failures": ({"clusters": [EAST, WEST]}, {"routing": "home", "node_mtbf": 40_000}, 1),
    "teams": ({"clusters": [EAST, WEST], "teams": TEAMS}, {"settings": {"share": "recent-use"}}, 1),
    "fabric": ({"clusters": [WIRED]}, {}, 2),
    "clouds": ({"clusters": [EAST], "clouds": CLOUDS}, {"delay_budget": 0.2}, 1),
    "shared-gpus": ({"clusters": [WEST]}, {"profiles": PROFILES}, 1),
    "many-nodes": ({"clusters": [LARGE]}, {}, 12),
    "everything": (
        {"clusters": [WIRED, WEST], "teams": TEAMS, "clouds": CLOUDS, "spending_cap": CAP},
        {"profiles": PROFILES, "node_mtbf": 80_000, "restart_cost": 30},
        2,
    ),
}


def jobs_of(workload, scale):
    random, time = Random(workload), 0
    for number in range(120):
        time += random.choice([0, 0, 5, 60, 300, 900])
        workers = random.choice([0, 0, 0, 0, 2, 3])
        each = random.choice([0, 0.5, 1, 2, 4] if workers else [0, 0.25, 0.5, 1, 1, 1, 1, 2, 3, 4, 8, 8, 12, 16])
        workers = 2 if workers and each == 0.5 else workers
        copies = workers or 1
        yield {
            "job_id": f"j{number}",
            "submit_time": time,
            "duration": float(random.choice([10, 100, 700, 2500, 9000, 30000]) + random.randrange(50)),
            "gpus": float(each * copies * (scale if each > 2 and not workers else 1)),
            "workers": workers,
            "cpus": random.choice([0, 1, 6, 20]) * copies,
            "memory": random.choice([0, 8, 40]) * copies,
            "gpu_type": random.choice([None, None, None, None, "A", "B", "A|B"]),
            "cluster": random.choice(["east", "east", "west"]),
            "allowed_clusters": random.choice([None] * 6 + ["east"]),
            "user": random.choice("uvw"),
            "team": random.choice(["red", "blue", None]),
            "priority": random.choice([0, 0, 0, 0, 1, -1]),
            "time_limit": random.choice([None, None, 36000]),
            "checkpointable": random.random() < 0.7,
            "comm_share": random.choice([0.0, 0.1, 0.5]),
            "collective": random.choice(["ring", "halving-doubling", "all-to-all"]),
            "network": random.choice([None] * 6 + ["leaf", "isolated"]),
            "profile": random.choice([None, "flat", "flat", "linear", "huge"]),
            "may_burst": random.random() < 0.9,
        }
