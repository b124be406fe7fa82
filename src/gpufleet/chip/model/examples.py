"""Made-up workloads, for trying the commands without a profile of one's own."""

from gpufleet.chip.model.workload import Curve, Kernel, Series, Workload
from gpufleet.model.units import GIB

_LAYER = (Kernel(400, 4e-4, kind="compute"), Kernel(96, 1e-4, kind="memory"))
_OPTIMIZER = (Kernel(4, 2e-4, kind="memory"),) * 20
_DECODE = (Kernel(24, 2e-4, kind="memory"), Kernel(40, 1e-4, kind="compute"), Kernel(8, 5e-5))

EXAMPLES: dict[str, Workload] = {
    workload.name: workload
    for workload in (
        Series("train", _LAYER * 32 + _OPTIMIZER, 16 * GIB),
        Series("serve", _DECODE, 8 * GIB),
        Curve("embed", (0.125, 0.25, 0.5, 1.0), (45.0, 72.0, 92.0, 100.0), 4 * GIB),
        Curve("finetune", (0.25, 0.5, 1.0), (36.0, 64.0, 100.0), 10 * GIB),
    )
}
