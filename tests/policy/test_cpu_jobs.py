import pytest

from gpufleet import simulate

from support.build import column, write
from support.invariants import check_run

GPU_NODE, CPU_NODE = "{names: [g], gpus: 8, cpus: 32}", "{names: [plain], gpus: 0, cpus: 64}"
FLEETS = {
    "one cluster": f"[{{name: c, nodes: [{GPU_NODE}, {CPU_NODE}]}}]",
    "the last of many": "["
    + "".join(f"{{name: c{n}, nodes: [{GPU_NODE}]}}, " for n in range(4))
    + f"{{name: last, nodes: [{{count: 4, gpus: 8, cpus: 32}}, {CPU_NODE}]}}]",
}


@pytest.mark.parametrize("clusters", FLEETS.values(), ids=FLEETS)
@pytest.mark.parametrize("history", [0, 40])
def test_jobs_without_gpus_take_a_gpu_node_only_once_the_others_are_full(clusters, history):
    past = [f"past{n},{n * 10},5,{n % 3},2" for n in range(history)]
    rows = [*past, *(f"c{n},{1000 + n},9000,0,16" for n in range(5)), "train,1010,600,8,16"]
    trace = write("jobs.csv", "\n".join(["job_id,submit_time,duration,gpus,cpus", *rows]))
    run = simulate(trace, write("fleet.yaml", f"clusters: {clusters}"))
    check_run(run)
    node = dict(run.allocations.select("job_id", "node").iter_rows())
    assert [node[f"c{n}"] == "plain" for n in range(5)] == [True] * 4 + [False]
    assert not any(column(run, "delay").values())
