"""What a running job holds on each of its nodes."""

import re
from contextlib import suppress

from gpufleet.backends.base import PlacedTask
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.slurm.commands import Commands
from gpufleet.backends.slurm.needs import Needs
from gpufleet.backends.slurm.queue import Row
from gpufleet.backends.slurm.site import Site
from gpufleet.formats.hosts import expand_hosts
from gpufleet.formats.slurm import parse_gres, parse_memory, parse_tres
from gpufleet.model.units import CPU, GPU

_DETAIL = re.compile(r"(?m)^ +Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES=(\S*)$")
_PART_OF_A_GPU = re.compile(r"\b(shard|mps)\b")


class Seating:
    """squeue gives only totals. Where they may be spread unevenly, Slurm is asked once for each run."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._known: dict[str, tuple[str, tuple[PlacedTask, ...]]] = {}

    def of(self, row: Row, needs: Needs, site: Site) -> tuple[PlacedTask, ...]:
        run = f"{row.restarts} {row.nodes} {row.tres}"
        known_run, seats = self._known.get(row.id, ("", ()))
        if row.state == "COMPLETING" and seats:  # Slurm lists only the nodes that it has not yet left
            return tuple(seat for seat in seats if seat.node in expand_hosts(row.nodes))
        if known_run != run:
            seats = self._find(row, needs, site)
            self._known[row.id] = run, seats
        return seats

    def keep(self, jobs: set[str]) -> None:
        self._known = {job: known for job, known in self._known.items() if job in jobs}

    def _find(self, row: Row, needs: Needs, site: Site) -> tuple[PlacedTask, ...]:
        tres, nodes = parse_tres(row.tres), expand_hosts(row.nodes)
        count = max(tres.nodes, len(nodes), 1)
        gpus = tres.gpus or needs.all_gpus(count)  # the totals leave out GPUs unless they are accounted for
        shares = bool(_PART_OF_A_GPU.search(f"{row.per_job} {row.per_node} {row.per_task}"))  # that GPU is then taken
        details = self._details(row, nodes) if count > 1 and gpus and not needs.gpus_per_node else {}
        seats = []
        for index, node in enumerate(nodes):
            cards, memory = details.get(node, (_share(gpus, count, index) + shares, tres.memory // count))
            cpus = _share(tres.cpus, count, index) * CPU
            if needs.exclusive and node in site.machines:
                cards, cpus = site.machines[node].node.gpus, site.machines[node].node.cpus
            seats.append(PlacedTask(node, cards * GPU, cpus, memory * site.layout.counts_memory))
        return tuple(seats)

    def _details(self, row: Row, nodes: list[str]) -> dict[str, tuple[int, int]]:
        """Each node's cards and memory. The job's own text can imitate such lines, so it is cut away first."""
        with suppress(RefusedError, ValueError):
            text = self._commands.run("scontrol", "--details", "show", "job", row.id)
            # The true lines come just before this one. Of what a user writes, only the name comes earlier.
            allocation = text.replace(f"JobName={row.name}", "", 1).partition("   MinCPUsNode=")[0]
            found = [
                (node, (sum(parse_gres(gres).values()), parse_memory(memory)))
                for hosts, memory, gres in _DETAIL.findall(allocation)
                for node in expand_hosts(hosts)
            ]
            if sorted(node for node, _ in found) == sorted(nodes):
                return dict(found)
        return {}


def _share(total: int, parts: int, index: int) -> int:
    return total // parts + (index < total % parts)
