"""A trace that asks for more than there is says so."""

import pytest

from gpufleet import simulate
from gpufleet.model.cloud import Cloud

from support.build import fleet_of, trace_of, write


def stream(gpus=8, every=1000, **columns):
    return trace_of([(f"j{n}", n * every, 3000, gpus, columns) for n in range(30)])


def told(*arguments, policy="greedy", **options):
    warnings = simulate(*arguments, policy, **options).summary["warnings"]
    return next((each.partition("ask for ")[2].partition(".")[0] for each in warnings if "overloaded" in each), None)


def test_the_whole_fleet():
    assert told(stream(), "1x8") == "281% of the GPUs"
    assert told(stream(every=3000), "1x8") is None
    assert told(stream(every=3000), "1x8", compress=2) == "194% of the GPUs"
    assert told(stream(), fleet_of([8], clouds=[Cloud("sky", 1.0)]), policy="no-wait") is None


def test_a_part_that_jobs_must_keep_to():
    write(
        "fleet.yaml",
        """clusters:
          - {name: east, nodes: [{count: 1, gpus: 8, gpu_type: A, cpus: 8, labels: {disk: ssd}}]}
          - {name: west, nodes: [{count: 9, gpus: 8, gpu_type: B, cpus: 8}]}""",
    )
    assert told(stream(cluster="east"), "fleet.yaml") is None
    assert told(stream(cluster="east"), "fleet.yaml", routing="home") == "281% of the GPUs in east"
    assert told(stream(gpu_type="a"), "fleet.yaml") == "281% of the GPUs of type a"
    assert told(stream(node_selector="disk=ssd"), "fleet.yaml") == "281% of the GPUs on nodes with disk=ssd"
    assert told(stream(gpus=0, cpus=8, every=0), "fleet.yaml") == "300% of the CPUs"


def test_neither_a_burst_that_fits_nor_one_long_job_nor_one_that_cannot_run_is_an_overload():
    assert told(trace_of([("a", 0, 86_400, 1), ("b", 1, 86_400, 7)]), "1x8") is None
    light = [(f"j{n}", n * 1000, 100, 8) for n in range(30)]
    assert told(trace_of([*light, ("long", 30_000, 100_000, 8), ("huge", 0, 30_000, 99)]), "1x8") is None


@pytest.mark.parametrize(("second", "expected"), [(0, 0.75), (1, 0.75), (999, 0.75), (1000, 0.5)])
def test_utilization_is_measured_to_the_last_end_if_the_jobs_came_in_a_burst(second, expected):
    summary = simulate(trace_of([("a", 0, 1000, 4), ("b", second, 1000, 8)]), "1x8", "fifo").summary
    assert summary["utilization"] == pytest.approx(expected)
