"""Checks that hold after every pass, and of every finished run, worked out afresh from first principles."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from gpufleet.fabric.contention import crowding, speed
from gpufleet.formats.trace.groups import DEFAULT_COLUMNS, group_defaults, parse_groups, parse_selector
from gpufleet.model.units import CPU, GPU, HOUR
from gpufleet.scheduler.features.sharing import GpuSharingStage, SharingJob
from gpufleet.scheduler.jobs.states import RUNNING, WAITING


def snapshot(ledger):
    nodes = [(node.up, node.used[:], node.idle, node.cpus, node.memory, node.tasks[:]) for node in ledger.nodes]
    wired = [c.links for c in ledger.clusters.values() if c.links]
    links = [(k.load.tolist(), k.sent.tolist(), k.owners.tolist(), k.spine_ports[:], k.touched) for k in wired]
    return nodes, links, [(c.by_idle[:], c.idle, c.held, c.shared, c.crowded) for c in ledger.clusters.values()]


def _after(tasks, node):
    """What these tasks use of each of the node's GPUs, and the CPUs and memory that they leave."""
    used, cpus, memory = [0] * node.size, node.spec.cpus, node.spec.memory
    for task in tasks:
        cpus, memory = cpus - task.cpus, memory - task.memory
        for device in set(task.devices):
            used[device] += task.share
    return used, cpus, memory


def check_ledger(ledger):
    """Every total and index follows from the tasks."""
    for node in ledger.nodes:
        assert (node.used, node.cpus, node.memory) == _after(node.tasks, node)
        assert node.idle == node.used.count(0)
    for cluster in ledger.clusters.values():
        up = [node for node in cluster.nodes if node.up]
        assert cluster.by_idle == [sum(n.bit for n in up if n.idle == idle) for idle in range(len(cluster.by_idle))]
        assert cluster.idle == sum(node.idle for node in up)
        assert cluster.held == sum(sum(node.used) for node in cluster.nodes)
        assert cluster.shared == sum(node.bit for node in up if any(task.share < GPU for task in node.tasks))
        assert cluster.crowded == sum(node.bit for node in cluster.nodes if len(node.tasks) > 1)
        for job, nodes in cluster.gangs.items():
            assert all((job, n.size) in [(t.job, len(t.devices)) for t in n.tasks] for n in cluster.members(nodes))
        for leaf in cluster.leaves:
            assert leaf.idle == sum(node.idle for node in up if node.leaf is leaf)


def check_links(state, cluster):
    """Loads follow from the placements, and every job has what it required and the speed that its links allow."""
    links, nodes = cluster.links, state.ledger.nodes
    load, owners, load_now, owners_now = (np.zeros_like(table) for table in (links.load, links.owners) * 2)
    for entry in state.entries.values():
        for allocation in filter(None, (entry.allocation, entry.nomination)):
            tasks = allocation.tasks
            if not tasks or nodes[tasks[0].node].cluster is not cluster:
                continue
            ranks = links.cabling.ranks(tasks, lambda node: nodes[node].spec.name)
            crosses = len(ranks.nodes) > 1 and len(ranks.traffic(entry.job.request.collective).source) > 0
            assert bool(allocation.wiring) == crosses
            if entry.job.request.network == "leaf":
                assert len({nodes[task.node].leaf for task in tasks}) == 1
            if not crosses:
                continue
            wiring, running = allocation.wiring, allocation is entry.allocation
            assert wiring.exclusive or entry.job.request.network != "isolated"
            if not wiring.exclusive:
                for table in (load, load_now) if running else (load,):
                    table.ravel()[wiring.flows.links] += wiring.flows.load
            owned = [(leaf, up) for leaf, its in zip(wiring.leaves, wiring.own, strict=False) for up in its]
            if wiring.exclusive and wiring.flows:
                owned = zip(*np.unravel_index(wiring.flows.links, load.shape)[1:], strict=True)
            for place in set(owned):
                for table in (owners, owners_now) if running else (owners,):
                    table[place] += 1
            if running:
                crowded = crowding(wiring.flows, links) if wiring.sends else 1
                assert entry.speed == entry.attempt.type_speed * speed(entry.job.comm_share, crowded)
    assert (load == links.load).all()
    assert (owners == links.owners).all()
    assert (owners_now + load_now.any(axis=0) <= links.working).all()


def check_accounts(state):
    accounts, rented = state.ledger.accounts, Counter()
    for entry in state.entries.values():
        if entry.allocation.rental:
            assert entry.job.may_burst
            assert not entry.allocation.tasks
            rented[entry.allocation.rental.quote.cloud.name] += entry.allocation.rental.quote.gpus
    assert +rented == +accounts.rented
    assert all(cloud.capacity is None or rented[cloud.name] <= cloud.capacity * GPU for cloud in accounts.clouds)
    assert all(amount <= accounts.cap.amount + 1e-6 for amount in accounts.charged.values())


def check_shared_gpus(state):
    """Floors hold, memory suffices, and a GPU that nobody else has a claim on is wholly its sharers'."""
    on_gpu = defaultdict(list)
    for entry in state.entries.values():
        if isinstance(entry.job, SharingJob) and entry.allocation.tasks:
            ((_, node, (device,), share, *_),) = entry.allocation.tasks
            assert share >= entry.job.floor
            on_gpu[node, device].append(entry)
    for (node, device), sharers in on_gpu.items():
        assert len(sharers) <= state.find(GpuSharingStage).most
        assert [each.job.profile for each in sharers].count("huge") <= 1
        claims = [task for task in state.ledger.nodes[node].tasks if device in task.devices]
        if len(claims) == len(sharers) and all(each.state is RUNNING for each in sharers):
            assert sum(task.share for task in claims) == GPU
            assert all((each.relative_speed == 1) == (len(sharers) == 1) for each in sharers)


def check_state(scheduler):
    state = scheduler.state
    check_ledger(state.ledger)
    check_accounts(state)
    check_shared_gpus(state)
    for cluster in state.ledger.clusters.values():
        if cluster.links:
            check_links(state, cluster)
    entries = state.entries.values()
    booked = sorted(task for node in state.ledger.nodes for task in node.tasks)
    assert booked == sorted(task for entry in entries for task in (*entry.allocation.tasks, *_nominated(entry)))

    # Neither what runs now, nor what will run once the victims have left, is overbooked.
    now = [task for entry in entries for task in entry.allocation.tasks]
    later = [task for e in entries for task in (e.allocation.tasks if e.state is RUNNING else _nominated(e))]
    for tasks in (now,) if now == later else (now, later):
        on_node = defaultdict(list)
        for task in tasks:
            on_node[task.node].append(task)
        for number, here in on_node.items():
            used, cpus, memory = _after(here, state.ledger.nodes[number])
            assert max(used, default=0) <= GPU
            assert min(cpus, memory) >= 0

    queued = [entry.job.id for entry in scheduler.queues.waiting_jobs()]
    assert sorted(queued) == sorted(entry.job.id for entry in entries if entry.state is WAITING)
    assert all(entry.request_class.reason for entry in entries if entry.state is WAITING)
    quotas = state.ledger.quotas
    if quotas.queues:
        held = Counter()
        for task in later:
            job = state.entries[task.job].job
            for queue in quotas.path(job.team):
                gpus = GPU if isinstance(job, SharingJob) else len(task.devices) * task.share
                held[queue.name] += round(gpus * quotas.weights.of_type(state.ledger.nodes[task.node].gpu_type))
        assert +held == +quotas.held
        assert all(team.limit is None or held[team.name] <= team.limit for team in quotas.queues.values())


def _nominated(entry):
    return entry.nomination.tasks if entry.nomination else ()


def check_run(run):
    """The tables tell a story that could have happened."""
    jobs = {job["job_id"]: job for job in run.jobs.to_dicts()}
    nodes = dict(zip(run.fleet.node_names, run.fleet.nodes, strict=True))
    attempts = defaultdict(lambda: defaultdict(list))
    for row in run.allocations.to_dicts():
        attempts[row["job_id"]][row["run"]].append(row)
    tables = {table: _by_job(getattr(run, table)) for table in ("shares", "waits", "stops", "speeds", "routes")}
    for name, job in jobs.items():
        job["rows"] = {table: rows[name] for table, rows in tables.items()}
        assert (job["state"] == "finished") == (name in attempts) == (job["reason"] == "")
        if name in attempts:
            _check_job(job, list(attempts[name].values()), nodes, run)
    _check_capacity(jobs, attempts, nodes)
    _check_bills(run)


def _by_job(table):
    rows = defaultdict(list)
    for row in table.to_dicts():
        rows[row["job_id"]].append(row)
    return rows


def _check_bills(run):
    cap, spent, clouds = run.fleet.spending_cap, Counter(), {cloud.name: cloud for cloud in run.fleet.clouds}
    attempts = run.rentals.join(run.allocations, on=["job_id", "run"], suffix="_held")
    assert len(attempts) == len(run.rentals) == (run.allocations["node"] == "").sum()
    for bill in attempts.to_dicts():
        cloud, start, end = clouds[bill["cloud"]], bill["start_time"], bill["end_time"]
        assert start == pytest.approx(bill["start_time_held"] - cloud.startup_time, abs=1e-3)
        assert end == pytest.approx(max(bill["end_time_held"], start + cloud.billing_minimum), abs=1e-3)
        assert bill["cost"] == pytest.approx(
            bill["transfer_cost"] + bill["hourly_price"] * (end - start) / HOUR, abs=1e-3
        )
        if cap:
            spent[start // cap.period] += bill["transfer_cost"]
            for period in range(int(start // cap.period), int(end // cap.period) + 1):
                seconds = min(end, (period + 1) * cap.period) - max(start, period * cap.period)
                spent[period] += bill["hourly_price"] * seconds / HOUR
    assert all(amount <= cap.amount + 1e-3 for amount in spent.values())
    assert run.summary["cloud_cost"] == pytest.approx(run.rentals["cost"].sum(), abs=1e-3)


def _check_job(job, attempts, nodes, run):
    free_from, worked, waited = job["submit_time"], 0.0, 0.0
    for number, rows in enumerate(attempts):
        ((cluster, start, end),) = {(row["cluster"], row["start_time"], row["end_time"]) for row in rows}
        assert free_from <= start <= end
        shares = [each for each in job["rows"]["shares"] if each["run"] == number]
        floor = max((each["floor"] for each in shares), default=0)
        assert sum(row["gpus"] for row in rows) == pytest.approx(floor or job["gpus"])
        assert all(each["share"] >= each["floor"] for each in shares)
        if rows[0]["node"]:
            _check_nodes(job, rows, [nodes[cluster, row["node"]] for row in rows], run)
        else:
            assert job["may_burst"]
        worked += max(0.0, end - start - run.summary["restart_cost"] * bool(number))
        waited, free_from = waited + start - free_from, end
    assert worked == pytest.approx(job["duration"] + job["lost_seconds"] + job["slowdown_seconds"], abs=1e-3)
    assert job["slowdown_seconds"] == pytest.approx(
        _slowdown(job, attempts, run), rel=1e-4, abs=0.2
    )  # speeds are rounded
    assert job["delay"] == pytest.approx(free_from - job["submit_time"] - job["duration"], abs=1e-3)
    waits, stops = job["rows"]["waits"], job["rows"]["stops"]
    assert sum(each["end_time"] - each["start_time"] for each in waits) == pytest.approx(waited, abs=1e-3)
    assert len(stops) == job["restarts"] == len(attempts) - 1
    assert job["checkpointable"] or {each["cause"] for each in stops} <= {
        "node-failed",
        "link-failed",
        "interrupted",
        "lease-ended",
        "probe-ended",
    }


def _check_nodes(job, rows, used, run):
    cluster, start, end = (rows[0][key] for key in ("cluster", "start_time", "end_time"))
    if job["workers"]:
        assert len(rows) == job["workers"]
    else:
        assert sum(row["gpus"] < node.gpus for row, node in zip(rows, used, strict=True)) <= 1
    _check_groups(job, rows, used, run)
    assert all(set(parse_selector(job["node_selector"])) <= set(node.labels) for node in used)
    if run.summary["routing"] == "home":
        assert cluster == job["cluster"]
    elif job["allowed_clusters"]:
        assert cluster in job["allowed_clusters"].split("|")
    for where, node, down, up in run.outages.iter_rows():
        assert where != cluster or node not in [n.name for n in used] or end <= down or up <= start


def _groups_of(job, rows):
    """For each row, the numbers and the groups that it may be of. Only a run across leaves is in another order."""
    if not job["task_groups"]:
        rules = (job[key] for key in DEFAULT_COLUMNS)
        return [[(0, group_defaults(*rules))]] * len(rows)
    tasks = [(n, group) for n, group in enumerate(parse_groups(job["task_groups"])) for _ in range(group.count)]
    sizes, asked = [round(row["gpus"] * GPU) for row in rows], [group.gpus for _, group in tasks]
    if not any(each["run"] == rows[0]["run"] for each in job["rows"]["routes"]):
        assert sizes == asked
        return [[task] for task in tasks]
    assert sorted(sizes) == sorted(asked)
    return [[task for task in dict.fromkeys(tasks) if task[1].gpus == size] for size in sizes]


def _check_groups(job, rows, used, run):
    spread, domains = [], defaultdict(set)
    for row, node, options in zip(rows, used, _groups_of(job, rows), strict=True):
        types = {node.devices[int(device)].type for device in row["devices"].split()}
        assert any(not group.gpu_types or types <= set(group.gpu_types) for _, group in options)
        if all(group.spread for _, group in options):
            spread.append(node.name)
        (number, group), *others = options
        if group.topology_required and not others:
            domains[number].add(_domain_of(row["cluster"], node, group.topology, run.fleet))
    assert len(spread) == len(set(spread))
    assert all(len(each) == 1 for each in domains.values())


def _domain_of(cluster, node, level, fleet):
    levels = [name for name, _ in node.domains]
    if level in levels:
        return node.domains[: levels.index(level) + 1]
    assert level == "leaf"
    (wired,) = (each for each in fleet.clusters if each.name == cluster)
    return wired.fabric.leaf_of[wired.nodes.index(node)]


def _slowdown(job, attempts, run):
    total, speeds = 0.0, [tuple(each.values()) for each in job["rows"]["speeds"]]
    for index, (_, number, time, pace) in enumerate(speeds):
        attempt, later = attempts[number][0], [t for _, n, t, _ in speeds[index:] if n == number]
        working = attempt["start_time"] + run.summary["restart_cost"] * bool(number)
        total += (max([*later, attempt["end_time"]][1], working) - max(time, working)) * (1 - pace)
    return total


def _check_capacity(jobs, attempts, nodes):
    changes = defaultdict(list)
    for name, runs in attempts.items():
        for rows in runs.values():
            if not rows[0]["node"]:
                continue
            for row, options in zip(rows, _groups_of(jobs[name], rows), strict=True):
                job, node, devices = jobs[name], (row["cluster"], row["node"]), row["devices"].split()
                part = row["gpus"] / sum(each["gpus"] for each in rows) if job["gpus"] else 1 / len(rows)
                amounts = {(node, device, 1): row["gpus"] / len(devices) for device in devices}
                cpus, memory = job["cpus"] * part, job["memory_bytes"] * part
                if job["task_groups"]:
                    cpus, memory = min(g.cpus for _, g in options) / CPU, min(g.memory for _, g in options)
                amounts[node, "cpus", nodes[node].cpus / CPU] = cpus
                amounts[node, "memory", nodes[node].memory] = memory
                for key, amount in amounts.items():
                    changes[key] += [(row["start_time"], amount), (row["end_time"], -amount)]
    for (*_, capacity), events in changes.items():
        held = 0.0
        for _, amount in sorted(events):
            held += amount
            assert held <= capacity * (1 + 1e-9)
