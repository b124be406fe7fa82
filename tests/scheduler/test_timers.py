import math
from heapq import heappop, heappush

from hypothesis import given
from hypothesis import strategies as st

from gpufleet.model.timers import Timers


@given(st.lists(st.tuples(st.booleans(), st.floats(-1e4, 1e4) | st.sampled_from([0.0, 600.0, 1200.0]))))
def test_rows_come_out_as_from_a_heap(steps):
    timers, heap = Timers(), []
    for number, (adds, time) in enumerate([*steps, *[(False, math.inf)] * len(steps)]):
        if adds:
            timers.add((time, number))
            heappush(heap, (time, number))
        elif heap and heap[0][0] <= time:
            assert timers.first_by(time) == heappop(heap)
            timers.drop_first()
        else:
            assert timers.first_by(time) is None
