"""The dashboard's requests to a real service with 5,000 nodes and 50,000 queued jobs. Its clusters are in memory."""

import logging
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from benchmarks.output import table, target
from gpufleet import Client
from gpufleet.backends.base import Phase
from gpufleet.controller.storage.team_samples import add_sample
from gpufleet.controller.views import TeamView
from gpufleet.model.fleet import Queue
from gpufleet.model.units import DAY, GPU, HOUR

CLUSTERS, NODES, QUEUED, ENDED, TEAMS, USERS = 20, 5_000, 50_000, 100_000, 40, 400
READERS, PAUSE = 20, 3.0  # as in dashboard/main.js
SECONDS_WATCHED, ENDS_A_SECOND = 30, 2  # few enough that the loop rests, or a slower pass would only batch more
_SIZES = [1] * 8 + [2, 2, 4, 4, 8, 8, 8, 16, 32, 64]
_LIST = "jobs?everyone=true&seats=3&limit=50&state="


def _pages(job, waiting):
    """The requests of each page, as its script makes them."""
    return {
        "Overview": ["overview", "map"],
        "Queue": [f"{_LIST}waiting"],
        "Queue, last page": [f"{_LIST}waiting&offset={QUEUED - 50}"],
        "Queue, searched": [f"{_LIST}waiting&search=sweep-77"],
        "Running": [f"{_LIST}running"],
        "My jobs": [f"jobs?user=user-7&seats=3&limit=10&state={state}" for state in ("waiting", "running", "ended")],
        "Ended": [f"{_LIST}ended"],
        "Ended, searched": [f"{_LIST}ended&search=sweep-7777"],
        "A waiting job (`why`)": [f"why/{waiting}", "jobs?everyone=true&state=waiting&limit=5"],
        "A job with a log": [f"why/{job}", f"logs/{job}?tail=65536"],
        "Teams": ["teams?span=day&limit=12"],
        "Nodes": ["nodes?limit=50&offset=200"],
        "One node": ["nodes?cluster=c3&name=c3-node-240&limit=1", f"{_LIST}running&cluster=c3&node=c3-node-240"],
    }


def pages(data, pool):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))  # its modules import each other from there
    from support.serving import until
    from support.stand_in import StandIn, serve_stand_ins

    logging.getLogger("gpufleet").setLevel(logging.ERROR)
    workload = _Workload(StandIn)
    queues = tuple(Queue(f"team-{index}", NODES * 8 // TEAMS * GPU) for index in range(TEAMS))
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "state")
        service, manager = serve_stand_ins(folder, workload.clusters, "auto", local_gpus=1, queues=queues)
        with service:
            client = Client(state=folder)
            job = client.wait(client.submit(["seq", "200000"], gpus=1, cwd=scratch)["job"]["id"])["id"]
            _add_history(manager.database, queues)
            until(lambda: client.overview()["waiting_jobs"] >= QUEUED)
            (last,) = client.find_jobs("waiting", everyone=True, offset=QUEUED - 1, limit=1)["jobs"]
            asked = _pages(job, last["id"])
            tokens = [client.create_token(f"reader-{index}", admin=True)["secret"] for index in range(READERS)]
            _one_at_a_time(service, tokens[0], asked, pool)
            _scrape(service, client.create_token("prometheus", read_only=True)["secret"], pool)
            _twenty_at_once(service, manager, workload, tokens, asked, pool)


class _Workload:
    """Every GPU is held. Each team has jobs in every cluster."""

    def __init__(self, cluster_class):
        self._draw, self._ids = random.Random(0), count()
        names = {f"c{number}": range(NODES // CLUSTERS) for number in range(CLUSTERS)}
        self.clusters = [
            cluster_class(name, [f"{name}-node-{index}" for index in each]) for name, each in names.items()
        ]
        for cluster in self.clusters:
            nodes = (report.node.name for report in cluster.nodes)
            for size in [64, *[4] * 16, *[1] * 100]:
                self._add(cluster, 8 * size, on=list(islice(nodes, size)), age=self._draw.uniform(0, DAY))
            for node in nodes:
                for _ in range(8):
                    self._add(cluster, 1, on=[node], age=self._draw.uniform(0, DAY))
        for index in range(QUEUED):
            self._add(self._draw.choice(self.clusters), self._draw.choice(_SIZES), age=6 * HOUR * (1 - index / QUEUED))

    def _add(self, cluster, gpus, **details):
        number, user = next(self._ids), self._draw.randrange(USERS)
        labels = {"user": f"user-{user}", "team": f"team-{user % TEAMS}", "name": f"train-sweep-{number}"}
        cluster.add(f"default/train-{number}", gpus, **labels, **details)

    def turn_over(self, seconds):
        """Jobs of one GPU end and arrive at a steady rate."""
        began = time.monotonic()
        for tick, cluster in zip(range(round(seconds * ENDS_A_SECOND)), cycle(self.clusters)):
            time.sleep(max(0.0, began + tick / ENDS_A_SECOND - time.monotonic()))
            jobs = cluster.jobs.copy().items()
            cluster.end(next(id for id, job in jobs if job.phase is Phase.RUNNING and job.tasks[0].gpus == GPU))
            self._add(cluster, 1)


def _add_history(database, queues):
    """As much as the database keeps: copies of the one job that has ended, and a day of samples."""
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {ENDED})"
    id, user = "'c0/default/old-' || n", f"'user-' || (n % {USERS})"
    view = f"json_set(view, '$.id', {id}, '$.user', {user}, '$.name', 'train-sweep-' || n, '$.end_time', ? + n)"
    with database.transaction() as db:
        copies = f"SELECT {id}, {user}, job, {view}, duration, finished FROM numbers, (SELECT * FROM history LIMIT 1)"
        db.execute(
            f"{numbers} INSERT INTO history (id, user, job, view, duration, finished) {copies}", (time.time() - ENDED,)
        )
        for period in range(96, 0, -1):
            teams = [TeamView(queue.name, queue.quota / GPU, None, 987.65, 12345.67) for queue in queues]
            add_sample(database, time.time() - 900 * period, teams)


def _one_at_a_time(service, token, asked, pool):
    """Each page is asked for when nothing is cached, which is the slowest case."""
    rows = [[name, *_uncached(service, token, paths, pool)] for name, paths in asked.items()]
    table("Each page with nothing cached, the median of three", ["Page", "Wall ms", "CPU ms", "kB"], rows)
    target("The slowest page, wall ms", max(row[1] for row in rows), "<=", 300)
    target("The slowest page, CPU ms", max(row[2] for row in rows), "<=", 300)
    target("The largest page, uncompressed kB", max(row[3] for row in rows), "<=", 200)


def _scrape(service, token, pool):
    wall, cpu, size = _uncached(service, token, [f"{service.address}/metrics"], pool)
    table("A scrape with nothing cached, the median of three", ["Wall ms", "CPU ms", "kB"], [[wall, cpu, size]])
    target("Of one core, a scrape every 30 s takes, %", 100 * cpu / 30_000, "<", 2)


def _uncached(service, token, paths, pool):
    """Wall ms, CPU ms and kB."""
    runs = []
    for _ in range(3):
        service._context.changed()
        with service._manager.locked() as loop:  # the loop renews its part of the expected starts, and a page the rest
            loop.state.starts._reading.until = 0.0
            service._manager.run_once(loop)
        before = _serving_cpu()
        [(seconds, size)] = pool.submit(_read, service.address, token, paths).result()
        runs.append((1000 * seconds, 1000 * (_serving_cpu() - before), size / 1000))
    return list(map(statistics.median, zip(*runs, strict=True)))


def _twenty_at_once(service, manager, workload, tokens, asked, pool):
    """The times without readers come before and after, so that a drift counts on both sides."""

    def measured(seconds):
        """Seconds of wall time, of passes, and of CPU time spent on requests."""
        with manager.locked() as loop:
            state = loop.state
        before = time.monotonic(), state.pass_seconds, _serving_cpu()
        workload.turn_over(seconds)
        return time.monotonic() - before[0], state.pass_seconds - before[1], _serving_cpu() - before[2]

    measured(3)
    first = measured(SECONDS_WATCHED / 2)
    open_pages = list(zip(tokens, cycle(asked.values())))
    reading = pool.submit(_watch, service.address, open_pages)
    wall, watched, serving = measured(SECONDS_WATCHED)
    waits = sorted(1000 * seconds for seconds in reading.result())
    alone = first[1] + measured(SECONDS_WATCHED / 2)[1]
    ended = SECONDS_WATCHED * ENDS_A_SECOND
    table(
        f"{READERS} open dashboards, while {ENDS_A_SECOND} jobs a second end and arrive",
        ["Figure", "Value"],
        [
            ["Wall ms in passes for each job that ends, with no reader", f"{1000 * alone / ended:.1f}"],
            ["The same with the readers", f"{1000 * watched / ended:.1f}"],
            ["Share of one core spent on their requests", f"{serving / wall:.1%}"],
            ["Refreshes", len(waits)],
            ["Wall ms of a refresh: median", statistics.median(waits)],
            ["95th percentile", waits[len(waits) * 95 // 100]],
            ["Slowest", waits[-1]],
        ],
    )
    target("The pass is slower by, %", 100 * (watched / alone - 1), "<", 10)
    target("Of one core, the readers take, %", 100 * serving / wall, "<", 10)
    target("A refresh among twenty, 95th percentile of wall ms", waits[len(waits) * 95 // 100], "<=", 300)


def _serving_cpu():
    """CPU seconds of this process, less those of this thread, of the control loop and of the clusters' workers."""
    names = {"MainThread", "gpufleet-controller", "gpufleet-lab", *(f"gpufleet-c{each}" for each in range(CLUSTERS))}
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate() if thread.name in names]
    return time.process_time() - sum(map(time.clock_gettime, clocks))


# The readers run in another process, as browsers do.


def _read(address, token, paths, refreshes=1, delay=0.0):
    """The seconds and bytes of each refresh of one page."""
    headers, results = {"Authorization": f"Bearer {token}"}, []
    # A browser sends a request again if the service closes an idle connection just then. This keeps none idle.
    settings = {"limits": httpx.Limits(keepalive_expiry=1), "timeout": 120, "trust_env": False, "verify": False}
    with httpx.Client(base_url=f"{address}/v1/", headers=headers, **settings) as client:
        for pause in [delay, *[PAUSE] * (refreshes - 1)]:
            time.sleep(pause)
            began = time.monotonic()
            size = sum(len(client.get(path).raise_for_status().content) for path in paths)
            results.append((time.monotonic() - began, size))
    return results


def _watch(address, open_pages):
    refreshes = round(SECONDS_WATCHED / PAUSE)
    with ThreadPoolExecutor(READERS) as threads:
        readers = [
            threads.submit(_read, address, token, paths, refreshes, PAUSE * index / READERS)
            for index, (token, paths) in enumerate(open_pages)
        ]
        return [seconds for reader in readers for seconds, _ in reader.result()]
