"""When nodes go down and come back in a replay."""

from random import Random

from gpufleet.formats.trace import Trace
from gpufleet.formats.trace.failures import read_failures
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.replay.options import Options

_MOST_FAILURES = 10_000_000

NodeChange = tuple[float, int, bool]
"""A time, a node, and whether it is then up."""


def node_changes(trace: Trace, fleet: Fleet, options: Options, last_submission: float) -> list[NodeChange]:
    """In order of time. Outages of one node that overlap become one."""
    outages: list[tuple[int, float, float]] = []
    if options.failures:
        first = trace.jobs.select("submit_time").min().item()
        for time, node, duration in read_failures(options.failures, fleet).iter_rows():
            start = (time - first) / options.compress
            outages.append((node, start, start + (options.repair_time if duration is None else duration)))
    if options.node_mtbf:
        # They cease at the last submission, or a long job without checkpoints might never finish.
        nodes, random, time = len(fleet.nodes), Random(f"failures {options.seed}"), 0.0
        if last_submission * nodes / options.node_mtbf > _MOST_FAILURES:
            raise InputError(
                f"--node-mtbf {options.node_mtbf:g} means over {_MOST_FAILURES:,} failures. It is in seconds."
            )
        while (time := time + random.expovariate(nodes / options.node_mtbf)) < last_submission:
            outages.append((random.randrange(nodes), round(time, 3), round(time, 3) + options.repair_time))

    changes: list[NodeChange] = []
    for node, start, end in sorted(outage for outage in outages if outage[2] >= 0):
        if changes and changes[-1][1] == node and start <= changes[-1][0]:
            changes[-1] = max(end, changes[-1][0]), node, True
        else:
            changes += [(max(start, 0.0), node, False), (end, node, True)]
    return sorted(changes)
