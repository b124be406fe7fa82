"""Exported routes and the contention model, against TCP flows through a leaf-spine of network namespaces.

The namespaces have no names and no link to the host's. Only this process's open files keep them alive,
so however it ends they go too, with their links, rules and settings.
"""

import json
import os
import shutil
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

import gpufleet
from benchmarks.output import CannotRunError, finish, section, table, target
from gpufleet.fabric.contention import crowding, flows_of
from gpufleet.fabric.links import Links
from gpufleet.formats.routes.addresses import MadeUpAddresses
from gpufleet.model.wiring import Routed, Wiring
from gpufleet.replay.network import cross_leaf_runs
from gpufleet.study.routes import routes

MBITS = 20  # of each link between a leaf and a spine: low, so that a busy processor is not the bottleneck
MTU = 4200  # room for the 4 KiB packets of RoCE
VOLUME = 8_000_000  # bytes that each flow sends in a step
LONGEST_STEP = 60  # seconds
HASH_SEEDS = range(1, 7)
PORT, CLIENT_PORT = 5201, 20000  # fixed, so that a flow hashes as the kernel says it will
FRR = Path("/usr/lib/frr")
QUEUES = ["FIFO", "fair"]  # at each link: one for all flows, or one for each, served in turn
TOOLS = ["ip", "iperf3", "nsenter", "ss", "sysctl", "tc", "timeout", "unshare"]
# Under hash policy 1 the kernel forwards by another hash than `ip route get` uses. These fields are the five-tuple.
SWITCH_SETTINGS = ["ip_forward=1", "fib_multipath_hash_policy=3", "fib_multipath_hash_fields=0x0037"]


def testbed(data, pool):
    if why := _cannot_run():
        raise CannotRunError(f"The testbed cannot run: {why}.")
    pinned, colliding = {}, {}
    two_rings = {"a": (6, "ring"), "b": (6, "ring")}
    with ExitStack() as stack:
        bed = Bed(stack, _replay(two_rings, "vclos", spines=4))
        bare = bed.rules()
        bed.pin("a", "b")
        pinned["`vclos`, 4 spines"] = bed.measure()
        bed.unpin("a")
        strays = bed.strays("b")
        bed.unpin("b")
        left_behind = len(bed.rules() ^ bare)
        for seed in HASH_SEEDS:
            bed.seed_hashes(seed)
            colliding[f"ECMP, 4 spines, seed {seed}"] = bed.measure()
    for results, title, run in (
        (pinned, "`vclos`, 2 spines of 2 links", _replay(two_rings, "vclos", spines=2, links=2)),
        (colliding, "`source-routing`, 2 spines", _replay(two_rings, "source-routing", spines=2)),
        (colliding, "`auto`, 2 spines, all-to-all", _replay({"a": (8, "all-to-all")}, "auto", spines=2)),
    ):
        with ExitStack() as stack:
            bed = Bed(stack, run)
            bare = bed.rules()
            bed.pin(*bed.jobs)
            strays += sum(map(bed.strays, bed.jobs))
            results[title] = bed.measure()
            bed.unpin(*bed.jobs)
            left_behind += len(bed.rules() ^ bare)
    _report(pinned, colliding)
    target("pinned flows off their paths, also once another job's routes are removed", strays, "<=", 0)
    target("rules and routes left after the removals", left_behind, "<=", 0)
    _under_frr()


def _under_frr():
    """`vtysh --dryrun` checks only the syntax. Here FRR's own daemons turn the configuration into rules."""
    if not (FRR / "pbrd").exists():
        print("The exported FRR configuration was not tried, because FRR is not installed.")
        return
    jobs = dict.fromkeys("ab", (6, "all-to-all"))
    with ExitStack() as stack:
        bed = Bed(stack, _replay(jobs, "balanced-routing", spines=2, links=2))
        bare = bed.rules()
        bed.start_frr()
        bed.pin("a", "b", format="frr")
        strays = _settled(lambda: bed.strays("a") + bed.strays("b"))
        bed.unpin("a", format="frr")
        _settled(lambda: not bed.strays("a"))
        strays += bed.strays("b")
        bed.unpin("b", format="frr")
        left_behind = _settled(lambda: len(bed.rules() ^ bare))
    target("under FRR, pinned flows off their paths", strays, "<=", 0)
    target("under FRR, rules and routes left after the removals", left_behind, "<=", 0)


def _settled(count):
    """Daemons work in their own time: 0 as soon as `count` gives that, or else what it gives after ten seconds."""
    deadline = time.monotonic() + 10
    while (found := count()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def _report(pinned, colliding):
    """Slowdowns are of a job that does nothing but communicate, which is where the model's error is largest."""
    free = [job for jobs in pinned.values() for job in jobs.values()]
    alone = {queue: median(rate for job in free for rate in job.rates(queue)) for queue in QUEUES}
    rows, errors = [], {queue: [] for queue in QUEUES}
    for title, jobs in (pinned | colliding).items():
        for name, job in jobs.items():
            rates = job.rates("FIFO")
            rows.append([title, name, len(rates), f"{min(rates) / MBITS:.1%}", f"{job.predicted:.2f}"])
            for queue in QUEUES:
                measured = job.slowdown(queue, alone[queue])
                error = job.predicted / measured - 1
                rows[-1] += [f"{measured:.2f}", f"{error:+.1%}"]
                if job.predicted > 1:
                    errors[queue].append(abs(error))
    header = ["Routes", "Job", "Flows", "Slowest flow", "Predicted slowdown"]
    header += [title for queue in QUEUES for title in (f"Measured, {queue}", "Error")]
    table(f"Testbed: links of {MBITS} Mbit/s, of which a flow alone gets {alone['FIFO'] / MBITS:.1%}", header, rows)
    slowest = min(rate for job in free for rate in job.rates("FIFO"))
    target("slowest flow of two jobs with exported routes, as a share of the link rate", slowest / MBITS, ">=", 0.9)
    for queue, found in errors.items():
        name = f"worst error of the predicted slowdown, of {len(found)} jobs with collisions, {queue} queues"
        target(name, max(found, default=np.inf), "<=", 0.15)


def _cannot_run():
    if not hasattr(os, "geteuid") or os.geteuid():
        return "it needs root, to make network namespaces"
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"it needs {', '.join(missing)}"
    if not Path("/proc/sys/net/ipv4/fib_multipath_hash_seed").exists():
        return "it needs a Linux whose multipath hash takes a seed"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "root may not make network namespaces here"
    return None


def _replay(jobs, policy, **fabric):
    """The jobs together on three leaves, each with two nodes of two GPUs."""
    with TemporaryDirectory() as scratch:
        trace, fleet = Path(scratch, "trace.csv"), Path(scratch, "fleet.yaml")
        rows = [f"{job},0,3600,{gpus},{collective}" for job, (gpus, collective) in jobs.items()]
        trace.write_text("\n".join(["job_id,submit_time,duration,gpus,collective", *rows]))
        cluster = {"name": "bed", "nodes": [{"count": 6, "gpus": 2}], "fabric": {"nodes_per_leaf": 2, **fabric}}
        fleet.write_text(json.dumps({"clusters": [cluster]}))
        run = gpufleet.simulate(trace, fleet, policy, comm_share=0.35)
    if run.jobs["start_time"].to_list() != [0] * len(jobs) or len(run.routes) != len(jobs):
        raise RuntimeError(f"{policy} did not run the jobs at once and across leaves")
    return run


class Namespace:
    """`stack` closes it, and first ends whatever was started in it."""

    def __init__(self, stack):
        self._stack, self._frr = stack, None
        line = ["unshare", "--net", "sh", "-c", "echo made; read -r _"]
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as maker:
            if not maker.stdout.readline():  # until then its namespace is still the host's
                raise RuntimeError("unshare made no network namespace")
            handle = os.open(f"/proc/{maker.pid}/ns/net", os.O_RDONLY)
            stack.callback(os.close, handle)
        self.path = f"/proc/{os.getpid()}/fd/{handle}"

    def run(self, *lines):
        command = ["nsenter", f"--net={self.path}", "sh", "-e"]
        done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, timeout=60)
        if done.returncode:
            raise RuntimeError(f"{lines}: {done.stderr}")
        return done.stdout

    def start(self, *line):
        """Under `timeout`, so that it ends even if this process is killed."""
        command = ["nsenter", f"--net={self.path}", "timeout", str(LONGEST_STEP), *line]
        process = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self._stack.callback(process.terminate)
        return process

    def start_frr(self):
        """With their sockets in a scratch folder, and mounts of their own over where they would write on the host."""
        folder = Path(self._stack.enter_context(TemporaryDirectory()))
        shutil.chown(folder, "frr")
        (folder / "vtysh.conf").touch()
        for daemon in ("zebra", "pbrd"):
            files = f"-f /dev/null -i {folder}/{daemon}.pid -z {folder}/zserv --vty_socket {folder}"
            mounts = "mount -t tmpfs none /run && mount -t tmpfs none /var/tmp"
            self.start("unshare", "--mount", "sh", "-c", f"{mounts} && exec {FRR / daemon} -P 0 {files} 2>&1")
            if _settled(lambda socket=folder / f"{daemon}.vty": not socket.exists()):
                raise RuntimeError(f"FRR's {daemon} did not start")
        self._frr = folder

    def configure_frr(self, text):
        (self._frr / "routes.conf").write_text(text)
        self.run(f"vtysh --vty_socket {self._frr} --config_dir {self._frr} --inputfile {self._frr}/routes.conf")


class Gpu(NamedTuple):
    space: Namespace
    leaf: int
    interface: str  # the leaf's
    address: str


class Flow(NamedTuple):
    job: str
    step: int
    source: Gpu
    to: Gpu
    up: int
    down: int


class Outcome(NamedTuple):
    predicted: float
    volumes: np.ndarray  # of each step
    steps: dict[str, dict[int, list[float]]]  # for each kind of queue and step, the flows' Mbit/s

    def rates(self, queue):
        return [rate for rates in self.steps[queue].values() for rate in rates]

    def slowdown(self, queue, alone):
        """A step lasts until its slowest flow has sent its volume."""
        return 1 + sum(self.volumes[step] * (alone / min(rates) - 1) for step, rates in self.steps[queue].items())


class Bed:
    """A run's fabric, with a namespace for each GPU and switch, and the addresses that exports use by default."""

    def __init__(self, stack, run):
        self._run, (self._cluster,) = run, run.fleet.clusters
        self._fabric = fabric = self._cluster.fabric
        self._cables = MadeUpAddresses(self._cluster, fabric)
        self._leaves = [Namespace(stack) for _ in fabric.leaves]
        self._spines = [Namespace(stack) for _ in range(fabric.spines)]
        for switch in self._leaves + self._spines:
            switch.run(*(f"sysctl -q net.ipv4.{each}" for each in SWITCH_SETTINGS))
            switch.run("sysctl -q net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0")
        self.seed_hashes(HASH_SEEDS[0])
        self._gpus = gpus = {
            (node.name, gpu): self._plug_gpu(Namespace(stack), node.name, gpu, leaf)
            for node, leaf in zip(self._cluster.nodes, fabric.leaf_of, strict=True)
            for gpu in range(node.gpus)
        }
        self._link_ends = []
        for leaf in range(len(self._leaves)):
            self._plug_leaf(leaf, [gpu.address for gpu in gpus.values() if gpu.leaf == leaf])
        self.jobs = {
            each.job: each.wiring for each in cross_leaf_runs(run.fleet, run.jobs, run.allocations, run.routes)
        }
        self._ranks = {
            job: [gpus[rank["node"], rank["gpu"]] for rank in routes(job, run)["ranks"]] for job in self.jobs
        }

    # Cables.

    def _plug_gpu(self, space, node, gpu, leaf):
        interface, address = self._cables.to_gpu(node, gpu)
        self._leaves[leaf].run(
            f"ip link add name {interface} mtu {MTU} type veth peer name nic mtu {MTU} netns {space.path}",
            f"ip address add 169.254.0.1 peer {address} dev {interface}",
            f"ip link set dev {interface} up",
        )
        space.run(
            f"ip address add {address} peer 169.254.0.1 dev nic",
            "ip link set dev nic gso_max_segs 1 up",  # a wire carries packets, not 64 KiB segments
            "ip route add default via 169.254.0.1",
        )
        return Gpu(space, leaf, interface, str(address))

    def _plug_leaf(self, leaf, addresses):
        """Its uplinks, and ECMP over them in both directions."""
        name, space = self._fabric.leaves[leaf], self._leaves[leaf]
        ups, downs = (
            [end(name, uplink) for uplink in range(self._fabric.uplinks)]
            for end in (self._cables.to_spine, self._cables.to_leaf)
        )
        for uplink, (up, down) in enumerate(zip(ups, downs, strict=True)):
            spine = self._spines[uplink // self._fabric.links]
            peer = f"name {down.interface} mtu {MTU} netns {spine.path}"
            space.run(f"ip link add name {up.interface} mtu {MTU} type veth peer {peer}")
            for switch, interface, address in ((space, up.interface, down.peer), (spine, down.interface, up.peer)):
                switch.run(f"ip address add {address}/31 dev {interface}", f"ip link set dev {interface} up")
                self._link_ends.append((switch, interface))
        space.run(f"ip route add default {_hops(ups)}")
        for number, spine in enumerate(self._spines):
            its = downs[number * self._fabric.links :][: self._fabric.links]
            spine.run(*(f"ip route add {address} {_hops(its)}" for address in addresses))

    @contextmanager
    def _queueing(self, queue):
        lines = [f"qdisc add dev DEVICE root tbf rate {MBITS}mbit burst 32k latency 20ms"]
        if queue == "fair":  # from HTB, which kernels without sfq or fq_codel have too
            limits = f"ceil {MBITS}mbit cburst 32k quantum {MTU}"
            lines = [
                "qdisc add dev DEVICE root handle 1: htb default 2",
                f"class add dev DEVICE parent 1: classid 1:1 htb rate {MBITS}mbit burst 32k {limits}",
                f"class add dev DEVICE parent 1:1 classid 1:2 htb rate 1kbit {limits}",  # acknowledgements
            ]
            for number, gpu in enumerate(self._gpus.values(), 3):
                flow = f"match ip src {gpu.address} match ip dport {PORT} 0xffff"
                lines.append(f"class add dev DEVICE parent 1:1 classid 1:{number} htb rate 1kbit {limits}")
                lines.append(f"filter add dev DEVICE parent 1: protocol ip u32 {flow} flowid 1:{number}")
        for switch, interface in self._link_ends:
            switch.run("tc -batch - <<END", *(line.replace("DEVICE", interface) for line in lines), "END")
        yield
        for switch, interface in self._link_ends:
            switch.run(f"tc qdisc del dev {interface} root")

    # Routes.

    def seed_hashes(self, seed):
        for number, switch in enumerate(self._leaves + self._spines):
            switch.run(f"sysctl -q net.ipv4.fib_multipath_hash_seed={100 * seed + number}")

    def start_frr(self):
        for switch in self._leaves + self._spines:
            switch.start_frr()

    def pin(self, *jobs, format="ip", remove=False):
        """Applies what is exported, as it is."""
        for job in jobs:
            for switch in routes(job, self._run, format=format, remove=remove)["switches"]:
                leaf, spine = switch["leaf"], switch["spine"]
                space = self._spines[spine] if leaf is None else self._leaves[self._fabric.leaves.index(leaf)]
                (space.run if format == "ip" else space.configure_frr)(switch["text"])

    def unpin(self, *jobs, format="ip"):
        self.pin(*jobs, format=format, remove=True)

    def rules(self):
        listings = (each.run("ip rule", "ip -4 route show table all") for each in self._leaves + self._spines)
        return {(number, line) for number, listing in enumerate(listings) for line in listing.splitlines()}

    def strays(self, job):
        """How many of its flows the kernel would send another way than the scheduler chose."""
        ranks, wiring = self._ranks[job], self.jobs[job]
        strays = int((self._paths(job) != wiring.paths()).any(axis=0).sum())
        for source, to in product(ranks, ranks):
            if source.leaf == to.leaf and source != to:
                strays += _next_link(self._leaves[source.leaf], source.interface, source, to) != to.interface
        return strays

    def _ends(self, job):
        ranks, traffic = self._ranks[job], self.jobs[job].traffic
        return [(ranks[source], ranks[to]) for source, to in zip(traffic.source, traffic.target, strict=True)]

    def _paths(self, job):
        """For each flow, the uplinks by which the kernel says it goes up and comes down."""
        paths, names, uplinks = [], self._fabric.leaves, range(self._fabric.uplinks)
        for source, to in self._ends(job):
            ups = [self._cables.to_spine(names[source.leaf], uplink).interface for uplink in uplinks]
            up = ups.index(_next_link(self._leaves[source.leaf], source.interface, source, to))
            spine, arrival = up // self._fabric.links, self._cables.to_leaf(names[source.leaf], up).interface
            first = spine * self._fabric.links
            downs = [self._cables.to_leaf(names[to.leaf], uplink).interface for uplink in uplinks[first:]]
            paths.append((up, first + downs.index(_next_link(self._spines[spine], arrival, source, to))))
        return np.array(paths).T

    # Traffic.

    def measure(self):
        """Each job's `Outcome`. The jobs' first steps run together, then their second, and so on."""
        paths = {job: self._paths(job) for job in self.jobs}
        flows = [
            Flow(job, step, *ends, up, down)
            for job, wiring in self.jobs.items()
            for step, ends, up, down in zip(wiring.traffic.step, self._ends(job), *paths[job], strict=True)
        ]
        outcomes = {
            job: Outcome(predicted, self.jobs[job].traffic.volumes, {queue: {} for queue in QUEUES})
            for job, predicted in self._predicted(paths).items()
        }
        for queue in QUEUES:
            with self._queueing(queue):
                for step in sorted({flow.step for flow in flows}):
                    together = [flow for flow in flows if flow.step == step]
                    for flow, rate in zip(together, self._send(together), strict=True):
                        outcomes[flow.job].steps[queue].setdefault(step, []).append(rate)
        return outcomes

    def _predicted(self, paths):
        links = Links(self._cluster)
        flows = {job: flows_of(self._fabric, its.leaves, its.traffic, paths[job]) for job, its in self.jobs.items()}
        for job, its in flows.items():
            links.post(Wiring(Routed.PINNED, self.jobs[job].leaves, its, sends=True), 1, for_real=False)
        return {job: crowding(its, links) for job, its in flows.items()}

    def _send(self, flows):
        """One step. Each flow's mean rate at its receiver, in Mbit/s, until it has sent its volume."""
        before = self._bytes_on_links()
        servers = [flow.to.space.start("iperf3", "--server", "--one-off", "--json") for flow in flows]
        for flow in flows:
            flow.to.space.run(f"timeout 20 sh -c 'until ss -Hltn sport = {PORT} | grep -q .; do sleep 0.05; done'")
        # iperf3 stops counting once all is written to the socket, so the socket is kept small.
        options = f"--cport {CLIENT_PORT} --congestion cubic --bytes {VOLUME} --window 64k --length 32k --json"
        clients = [flow.source.space.start("iperf3", "--client", flow.to.address, *options.split()) for flow in flows]
        results = [json.loads(each.communicate()[0]) for each in clients + servers]
        if errors := [result["error"] for result in results if "error" in result]:
            raise RuntimeError(f"iperf3: {errors[0]}")
        _check_paths(flows, self._bytes_on_links() - before)
        return [result["end"]["sum_received"]["bits_per_second"] / 1e6 for result in results[: len(flows)]]

    def _bytes_on_links(self):
        counts = Counter()
        for leaf, (name, space) in enumerate(zip(self._fabric.leaves, self._leaves, strict=True)):
            stats = {link["ifname"]: link["stats64"] for link in json.loads(space.run("ip -json -stats link"))}
            for way, uplink in product(("tx", "rx"), range(self._fabric.uplinks)):
                counts[way, leaf, uplink] = stats[self._cables.to_spine(name, uplink).interface][way]["bytes"]
        return counts


def _check_paths(flows, carried):
    """The links' byte counters must bear out the paths that the kernel named."""
    named = Counter(
        end for flow in flows for end in [("tx", flow.source.leaf, flow.up), ("rx", flow.to.leaf, flow.down)]
    )
    for link in named.keys() | carried.keys():
        volumes = carried[link] / (VOLUME * 1.03)  # with headers and acknowledgements
        if round(volumes) != named[link]:
            raise RuntimeError(f"link {link} carried {volumes:.2f} flows' bytes, and was said to carry {named[link]}")


def _hops(ports):
    return " ".join(f"nexthop via {port.peer} dev {port.interface}" for port in ports)


def _next_link(switch, arrival, source, to):
    packet = f"{to.address} from {source.address} iif {arrival} ipproto tcp sport {CLIENT_PORT} dport {PORT}"
    return json.loads(switch.run(f"ip -json route get {packet}"))[0]["dev"]


if __name__ == "__main__":
    with section("testbed"):
        testbed(None, None)
    finish()
