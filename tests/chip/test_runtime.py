"""The runtime's bookkeeping, against a stand-in for the driver. That shows nothing of how a real GPU behaves."""

import inspect
import threading
from itertools import count
from types import SimpleNamespace

import pytest

import gpufleet
from gpufleet.formats.chip.profiles import read_profiles
from gpufleet.runtime import CudaError, SharedGpu, driver, measure, measure_curve


class Driver:
    """A GPU of 132 SMs that makes 15 groups of 8. Each call must fit the signature that the real bindings have."""

    def __init__(self, cuda):
        self.cuda, self.handles, self.refuses = cuda, count(1), None
        self.alive, self.current = {}, []
        self.work, self.waits = {}, {}  # by context: what it launched, and what it waits for

    def __getattr__(self, name):
        real = getattr(self.cuda, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            inspect.signature(real).bind(*arguments)
            if name == self.refuses:
                return self.cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            return self.cuda.CUresult.CUDA_SUCCESS, *self.answer(name, *arguments)

        return call

    def answer(self, name, first=None, second=None, *_):
        match name:
            case "cuDeviceGetDevResource":
                return [self.resource(range(132))]
            case "cuDevSmResourceSplitByCount":
                return [[self.resource(range(at, at + 8)) for at in range(0, 120, 8)] + [None], 15, None]
            case "cuDevResourceGenerateDesc":
                return [{sm for resource in first[:second] for sm in resource.sms}]
            case "cuGreenCtxCreate" | "cuGreenCtxStreamCreate" | "cuEventCreate":
                self.alive[handle := next(self.handles)] = first
                return [handle]
            case "cuDevicePrimaryCtxRetain":
                self.alive[first] = None
            case "cuGreenCtxDestroy" | "cuStreamDestroy" | "cuEventDestroy" | "cuDevicePrimaryCtxRelease":
                del self.alive[first]
            case "cuCtxPushCurrent":
                self.current.append(first)
            case "cuCtxPopCurrent":
                self.current.pop()
            case "cuGreenCtxRecordEvent":
                self.alive[second] = self.before(first)
            case "cuGreenCtxWaitEvent":
                self.waits[first] = self.waits.get(first, set()) | self.alive[second]
        return [first]

    def resource(self, sms):
        sizes = SimpleNamespace(smCount=len(sms), minSmPartitionSize=8, smCoscheduledAlignment=8)
        return SimpleNamespace(sms=sms, sm=sizes)

    def sms(self, stream):
        return self.alive[self.alive[stream]]

    def before(self, context):
        return self.work.get(context, set()) | self.waits.get(context, set())

    def launch(self, gpu, workload, kernel):
        """Returns the kernel's SMs, and the kernels that must end before it starts."""
        with gpu.stream(workload) as stream:
            context = self.alive[stream]
            assert self.current == [context]
            earlier = self.before(context)
            self.work.setdefault(context, set()).add(kernel)
            return self.sms(stream), earlier


@pytest.fixture
def fake(cuda, monkeypatch):
    fake = Driver(cuda)
    monkeypatch.setattr(driver, "bindings", lambda: fake)
    yield fake
    assert (fake.alive, fake.current) == ({}, [])


def test_a_change_waits_for_a_workloads_own_kernels_and_for_those_on_its_new_sms_only(fake):
    with SharedGpu({"a": 32, "b": 32, "c": 32}) as gpu:
        sms = [fake.launch(gpu, name, f"{name}1")[0] for name in "abc"]
        assert sms == [set(range(first, first + 32)) for first in (0, 32, 64)]
        gpu.repartition({"a": 48, "b": 16, "c": 32})
        assert [fake.launch(gpu, name, f"{name}2")[1] for name in "abc"] == [{"a1", "b1"}, {"b1"}, {"c1"}]
        gpu.repartition({"a": 48})
        gpu.repartition({"d": 48, "e": 16, "a": 8})
        assert fake.launch(gpu, "a", "a3")[1] >= {"a2", "c2"}


def test_prepared_contexts_are_used_again(fake):
    with SharedGpu({"a": 32, "b": 64}) as gpu:
        gpu.prepare({"a": 64, "b": 32})
        made = set(fake.alive)
        for shares in ({"a": 64, "b": 32}, {"a": 32, "b": 64}):
            gpu.repartition(shares)
            assert (gpu.shares, set(fake.alive)) == (shares, made)


def test_a_change_waits_until_no_thread_is_launching(fake):
    with SharedGpu({"a": 32}) as gpu:
        change = threading.Thread(target=gpu.repartition, args=[{"a": 64}])
        with gpu.stream("a"):
            change.start()
            change.join(0.05)
            assert gpu.shares == {"a": 32}
            with pytest.raises(gpufleet.InputError, match="after that block"):
                gpu.repartition({"a": 8})
        change.join()
        assert gpu.shares == {"a": 64}


def test_the_printed_settings_run_even_where_the_driver_makes_fewer_groups(fake):
    found, scope = gpufleet.partition(["train", "serve"], gpu="h100", mechanism="green-context"), {}
    exec(found["settings"], scope)
    with scope["gpu"] as gpu:
        assert gpu.shares == found["shares"] | {"train": found["shares"]["train"] - 8}


@pytest.mark.parametrize(("shares", "message"), [({"a": 12}, "multiple of 8"), ({"a": 72, "b": 72}, "ask for 144")])
def test_shares_that_break_the_drivers_rules_are_refused(fake, shares, message):
    with pytest.raises(gpufleet.InputError, match=message):
        SharedGpu(shares)


def test_a_refusal_by_the_driver_is_raised_and_changes_nothing(fake):
    with SharedGpu({"a": 32}) as gpu:
        fake.refuses = "cuGreenCtxStreamCreate"
        with pytest.raises(CudaError, match="cuGreenCtxStreamCreate failed with CUDA_ERROR_OUT_OF_MEMORY"):
            gpu.repartition({"a": 64})
        assert len(fake.launch(gpu, "a", "a1")[0]) == 32


def test_a_measured_curve_is_a_profile(fake, monkeypatch):
    times = []
    monkeypatch.setattr(measure, "perf_counter", lambda: sum(times))
    speeds = measure_curve("w", lambda stream: times.append(1 / len(fake.sms(stream))), "w.csv", steps=2, memory=5)
    assert speeds == pytest.approx({sms: sms for sms in (16, 32, 48, 64, 88, 132)})
    curve = read_profiles("w.csv")["w"]
    assert (curve.relative_speed(0.5), curve.memory) == (pytest.approx(0.5), 5)


def test_a_machine_without_a_driver_gets_a_clear_message(fake, monkeypatch):
    def missing(flags):
        raise RuntimeError("no libcuda")

    monkeypatch.setattr(fake, "cuInit", missing)
    with pytest.raises(CudaError, match=r"needs an NVIDIA GPU.*no libcuda"):
        SharedGpu({"a": 8})
