"""However a pod asks for a GPU, it is not imported as a CPU job."""

import json
from pathlib import Path

import pytest

from gpufleet import read_trace
from gpufleet.model.units import GPU

from support.samples import _pod


@pytest.mark.parametrize(
    ("annotations", "limits", "gpus", "exact"),
    [
        ({"gpu-fraction": "0.5"}, {}, 0.5, True),
        ({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"}, {}, 2, False),
        ({"gpu-fraction": "half"}, {}, 1, False),
        ({"gpu-memory": "2000"}, {}, 1, False),
        ({"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory": "8000"}, {}, 1, False),
        ({}, {"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-cores": "25"}, 0.25, True),
        ({}, {"nvidia.com/gpu": "1", "nvidia.com/gpucores": "30", "nvidia.com/gpumem": "3000"}, 0.3, True),
        ({}, {"nvidia.com/gpu.shared": "1"}, 1, False),
        ({}, {"gpu.intel.com/i915": "4"}, 4, False),
        ({}, {"gpu.intel.com/i915": "1", "gpu.intel.com/millicores": "500"}, 1, False),
        ({}, {"rdma/gpu_rail": "1"}, 0, True),
        ({}, None, 1, False),
    ],
)
def test_every_way_to_ask_for_a_gpu_is_counted(annotations, limits, gpus, exact):
    pod = _pod("p", 0, 1, 2, 0)
    pod["metadata"]["annotations"] = annotations
    if limits is None:
        pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "gpu"}]
    pod["spec"]["containers"][0]["resources"]["limits"] |= limits or {}
    Path("pods.json").write_text(json.dumps({"kind": "List", "items": [pod]}))
    trace = read_trace("pods.json")
    assert trace.jobs["gpus"].to_list() == [gpus * GPU]
    assert any("counted as whole GPUs" in note for note in trace.warnings) != exact
