"""The service's answers as words."""

import codecs
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import hostlist

from gpufleet.report.budgets import in_unit
from gpufleet.report.wording import counted, money, span

Json = dict[str, Any]

JOB_COLUMNS = ("Job", "Name", "User", "GPUs", "State", "For", "Where or why")
NODE_COLUMNS = ("Cluster", "Node", "Type", "GPUs held", "State", "Jobs")
_NAMED_JOBS = 10


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def some_of(names: list[str]) -> str:
    return ", ".join(names[:_NAMED_JOBS]) + (" and more" if names[_NAMED_JOBS:] else "")


def place(job: Json) -> str:
    tasks = job["seats"]
    nodes = list(dict.fromkeys(task["node"] for task in tasks))
    listed = hostlist.collect_hostlist(nodes, silently_discard_bad=True) or ", ".join(nodes)
    if len(tasks) == 1 and (devices := tasks[0]["devices"]):
        listed += f" (GPU{'s' * (len(devices) > 1)} {' '.join(map(str, devices))})"
    return f"on {listed} " * bool(nodes) + f"in {job['cluster']}" + _share(job)


def _share(job: Json) -> str:
    if profile := job.get("mig_profile"):
        return f", in a MIG instance of {profile}"
    return f", with {job['share']:.0%} of the GPU and {job['share_memory'] / 2**30:.1f} GiB" if job.get("share") else ""


def summary(job: Json) -> str:
    """One sentence about a job."""
    head = f"Job {job['id']} ({', '.join(filter(None, [job['name'], counted(job['gpus'], 'GPU')]))})"
    reason = f": {job['reason']}" if job["reason"] else ""
    if job["end_time"] is not None:
        ran = f" after {span(job['end_time'] - job['start_time'])}" if job["start_time"] is not None else ""
        if job["phase"] == "cancelled" and job["reason"].startswith("by "):
            return f"{head} was cancelled {job['reason']}{ran}."
        return f"{head} {'was ' * (job['phase'] == 'cancelled')}{job['phase']}{ran}{reason}."
    if job["phase"] in ("waiting", "held"):
        return f"{head} is {job['phase']}{reason}."
    return f"{head} is {job['phase']} {place(job)}."


def saves(job: Json) -> Iterator[str]:
    if job.get("periodic") and job["phase"] == "running":
        yield f"It {_last_save(job)}."
    if lost := job.get("lost_seconds"):
        yield f"Stops have cost it {span(lost)} of work that it had not saved."


def speeds(job: Json) -> Iterator[str]:
    if learned := job.get("learned_speeds"):
        slowest, *others = sorted(learned, key=learned.get)
        ratios = " and ".join(f"{learned[name]:g} times as fast on {name.upper()}" for name in others)
        yield f"Its runs so far suggest that it is {ratios} as on {slowest.upper()}."


def _last_save(job: Json) -> str:
    if job["saved_at"] is None:
        return "has reported no save in this run"
    return f"last saved {span(max(0.0, time.time() - job['saved_at']))} ago"


def after_submit(answer: Json, dry_run: bool = False) -> list[str]:
    """What has become of a job that was submitted just now, or what would."""
    job = answer["job"]
    if job["end_time"] is not None:
        return [summary(job)]
    if job["phase"] not in ("waiting", "held"):
        return [f"It {'would start now' if dry_run else 'is ' + job['phase']} {place(job)}."]
    reason = [f"It {'would wait' if dry_run else 'waits'}: {job['reason']}."] if job["reason"] else []
    return [*reason, *outlook(answer)]


def outlook(answer: Json) -> list[str]:
    job, ahead, count = answer["job"], answer["ahead"], answer["ahead_count"]
    if job["phase"] != "waiting":
        return []
    queue = f"Ahead of it: {counted(count, 'job')} ({some_of(ahead)})." if ahead else "It is first in its queue."
    if job["expected_start"] is None:
        return [queue, "No start can be estimated yet."]
    return [queue, f"It is expected to start {expected_in(job, time.time())}."]


def expected_in(job: Json, now: float, likeliest: bool = True) -> str:
    """Such as `in 5.0 min to 2.0 h, most likely in 30.0 min`."""
    first, middle, last = (job[f"expected_start{end}"] - now for end in ("_earliest", "", "_latest"))
    if last < 1:
        return "now"
    between = f"in {span(first)} to {span(last)}" if first >= 1 else f"within {span(last)}"
    return f"{between}, most likely {f'in {span(middle)}' if middle >= 1 else 'now'}" if likeliest else between


def job_row(job: Json) -> list[str]:
    waits = job["phase"] in ("waiting", "held")
    since = job["submit_time"] if waits or job["start_time"] is None else job["start_time"]
    note = job["reason"] if waits or job["end_time"] is not None else place(job)
    if waits and job["expected_start"] is not None:
        note = f"{note}; expected {expected_in(job, time.time(), likeliest=False)}".removeprefix("; ")
    if job.get("periodic") and job["phase"] == "running":
        note += f"; {_last_save(job)}"
    lasted = span(max(0.0, (job["end_time"] or time.time()) - since))
    return [job["id"], job["name"], job["user"], f"{job['gpus']:g}", job["phase"], lasted, note]


def left_out(waiting: int, running: int) -> str:
    counts = [f"{count:,} more {state}" for state, count in (("waiting", waiting), ("running", running)) if count > 0]
    return f"Not listed: {' and '.join(counts)}. Use --limit or --search." if counts else ""


def node_row(node: Json) -> list[str]:
    jobs = list(dict.fromkeys(job for on_gpu in node["jobs"] for job in on_gpu))
    held = f"{_held(node):g} of {len(node['used'])}"
    return [node["cluster"], node["name"], node["gpu_type"], held, node["closed"] or "open", some_of(jobs)]


def _held(node: Json) -> float:
    return float(sum(min(1.0, used) for used in node["used"]))


def overview(fleet: Json) -> Iterator[str]:
    held, owned = (sum(cluster[key] for cluster in fleet["clusters"]) for key in ("held_gpus", "gpus"))
    gpus, phases = f"{held:,g} of {counted(owned, 'GPU')} held", fleet["phases"]
    yield f"{gpus}; {phases['running']:,} running and {phases['waiting']:,} waiting, under {fleet['policy']}."
    if error := fleet.get("reload_error"):
        yield f"The fleet file is not in force, and the old settings stay: {error}"
    for webhook in (each for each in fleet.get("webhooks", ()) if each["error"]):
        yield f"The webhook {webhook['name']} fails, with {webhook['waiting']:,} waiting: {webhook['error']}."
    if shadow := fleet["shadow"]:
        same, decisions = shadow["same"], shadow["decisions"]
        agreed = (
            f"In {same:,} of the last {counted(decisions, 'decision')}, both schedulers started the job on the same "
            "nodes. Start times are not compared."
        )
        yield f"Shadow mode: nothing is changed. {agreed if decisions else 'There is no decision to compare yet.'}"
    if cap := fleet["cap"]:
        charged, amount = (money(cap[key], fleet["currency"]) for key in ("charged", "amount"))
        yield f"Clouds: {charged} of the cap of {amount} is spent or committed."
        if cap["held"]:
            yield "Nothing is rented, since a restore may have lost some spending: see `gpufleet release --help`."
    yield from (_budget(team, each, fleet["currency"]) for team in fleet["teams"] for each in team.get("budgets", ()))
    for each in (*fleet["clusters"], *fleet["clouds"]):
        if each["trouble"]:
            yield f"{each['name']} does not answer: {each['trouble']}"
        yield from (f"{each['name']}: {fault}" for fault in each.get("fabric_faults", ()))


def _budget(team: Json, budget: Json, currency: str) -> str:
    used, committed, amount = (
        in_unit(budget[key], budget["unit"], currency) for key in ("used", "committed", "amount")
    )
    held = " It is held after a restore: see `gpufleet release --help`." * budget["held"]
    until = clock(budget["period_ends"])
    return f"Team {team['name']} has used {used} and committed {committed} of {amount}, until {until}.{held}"


def for_a_terminal(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A job's output keeps its colours and progress bars, but can do nothing else to its reader's terminal."""
    for text in codecs.iterdecode(pieces, "utf-8", errors="replace"):
        yield re.sub(r"\x1b(?!\[[\d;]*[mK])|[\0-\7\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]", "\ufffd", text).encode()
