import math
from heapq import heappop, heappush

from hypothesis import given
from hypothesis import strategies as st

from gpufleet.model.timers import Timers


@given(st.lists(st.none() | st.floats(-1e4, 1e4) | st.sampled_from([0.0, 600.0, 1200.0])))
def test_rows_come_out_as_from_a_heap(steps):
    timers, heap = Timers(), []
    for number, time in enumerate([*steps, *[None] * len(steps)]):
        assert timers.first() == (heap[0][0] if heap else math.inf)
        if time is not None:
            timers.add((time, number))
            heappush(heap, (time, number))
        elif heap:
            assert timers.pop() == heappop(heap)
