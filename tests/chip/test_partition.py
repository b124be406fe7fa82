"""The partition command: its settings, its messages and its page."""

import random
import re
import subprocess
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpufleet
from gpufleet.chip.model.goal import Goal
from gpufleet.chip.model.gpu import PRESETS
from gpufleet.chip.model.tenant import Tenant
from gpufleet.chip.model.workload import Curve
from gpufleet.chip.static.mechanisms import Mechanism, best_shares
from gpufleet.chip.static.settings import settings_for
from gpufleet.chip.static.split import expected_speeds

from support.build import command, write
from support.chips import any_workload

# As in NVIDIA's MIG user guide: each card's profiles, and in the same order their sizes and starts.
MIG_PLACEMENTS = [(1, range(7)), (2, (0, 2, 4, 6)), (2, (0, 2, 4)), (4, (0, 4)), (4, (0,)), (8, (0,))]
OF_80_GB = "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb"
MIG_NAMES = {
    "a100-40gb": "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
    **dict.fromkeys(["a100-80gb", "h100", "h100-pcie"], OF_80_GB),
    "h100-nvl": "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
    "h200": "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
    "b200": "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
}
CURVES = "workload,share,speed\na,0.25,1\na,1,2\nb,0.25,1\nb,1,4\n"


def check_mig(gpu, text, shares):
    places, names = re.findall(r"(\dg\.\d+gb):(\d)", text), MIG_NAMES[gpu.name].split()
    taken, sms = [], [gpu.mig_sms[0], gpu.mig_wide_1g_sms, *gpu.mig_sms[1:]]
    for name, start in places:
        memory, starts = MIG_PLACEMENTS[names.index(name)]
        assert int(start) in starts
        taken += range(int(start), int(start) + memory)
    assert len(set(taken)) == len(taken)
    assert sum(int(name[0]) for name, _ in places) <= 7
    assert sorted(sms[names.index(name)] for name, _ in places) == sorted(shares)
    assert len(set(re.findall("export .*", text))) == len(shares)


def check_mps(gpu, text, shares):
    assert [
        round(float(percent) * gpu.sms, 6) / 100 // 2 * 2 for percent in re.findall("PERCENTAGE=(.*)", text)
    ] == shares


def check_green_context(gpu, text, shares):
    least, multiple = (4, 2) if gpu.name.startswith("a100") else (8, 8)
    assert [int(sms) for sms in re.findall(r"': (\d+)", text)] == shares
    assert all(sms >= least and sms % multiple == 0 for sms in shares)


def check_cu_mask(gpu, text, shares):
    masks = [range(int(first), int(last) + 1) for first, last in re.findall(r"HSA_CU_MASK=0:(\d+)-(\d+)", text)]
    assert [len(mask) for mask in masks] == shares
    assert sorted(bit for mask in masks for bit in mask) == list(range(sum(shares)))
    for mask in masks:
        assert Counter(bit % 8 for bit in mask) == dict.fromkeys(range(8), len(mask) // 8)


@given(st.integers(0, 10**6))
@pytest.mark.parametrize("check", [check_mig, check_mps, check_green_context, check_cu_mask])
def test_every_output_obeys_its_mechanisms_rules(check, seed):
    draw, mechanism = random.Random(seed), Mechanism(check.__name__.removeprefix("check_").replace("_", "-"))
    gpu = draw.choice([gpu for gpu in PRESETS.values() if mechanism.works_on(gpu)])
    workloads = {f"w{index}": any_workload(draw, f"w{index}") for index in range(draw.randint(1, 6))}
    floors = {name: draw.choice([0, 0, 0.1, 0.3]) for name in workloads}
    while True:
        try:
            tenants = {name: Tenant(workload, floors[name]) for name, workload in workloads.items()}
            shares = best_shares(gpu, tenants, mechanism, draw.choice(list(Goal)))
            break
        except gpufleet.InputError:
            workloads.popitem()
    assert workloads
    check(gpu, settings_for(gpu, mechanism, shares), [share.sms for share in shares.values()])
    assert sum(share.sms for share in shares.values()) <= gpu.sms
    assert sum(each.memory for each in workloads.values()) <= gpu.memory
    for name, share in shares.items():
        assert (share.instance.profile.compute / 7 if share.instance else share.sms / gpu.sms) >= floors[name]
        assert 0 < share.speed <= 1 + 1e-9
        assert not share.instance or workloads[name].memory <= gpu.memory * share.instance.profile.memory / 8


@given(st.integers(0, 10**6))
def test_no_split_beats_the_one_chosen_even_on_curves_with_steps(seed):
    draw, gpu = random.Random(seed), PRESETS["h100"]
    curves = {
        name: Curve(name, (0.1, 0.3, 0.5, 1), tuple(sorted(draw.uniform(1, 9) for _ in range(4)))) for name in "abc"
    }
    splits = np.array([sms for sms in product(range(8, 129, 8), repeat=3) if sum(sms) == 128])
    every = expected_speeds(gpu, list(curves.values()), splits)
    tenants = {name: Tenant(curve) for name, curve in curves.items()}
    most, fairest = (
        [share.speed for share in best_shares(gpu, tenants, Mechanism.GREEN_CONTEXT, goal).values()] for goal in Goal
    )
    assert sum(most) == pytest.approx(every.sum(1).max())
    assert min(fairest) == pytest.approx(every.min(1).max(), rel=0.02)


def test_a_workload_whose_curve_dips_leaves_sms_idle():
    write("p.csv", "workload,share,speed\nw,0.125,5\nw,0.25,9\nw,0.5,8\nw,0.9,8\nw,1,10")
    assert gpufleet.partition(["w", "w"], "p.csv", gpu="mcm-gpu")["shares"]["w"] == 64


def test_json_gives_stp_antt_and_shares(capsys):
    found = command(capsys, f"partition a b a --profiles {write('p.csv', CURVES)} --floor b=50% --json").json
    assert found["shares"]["b"] == 54
    assert {found["shares"]["a"], found["shares"]["a#2"]} == {26, 28}
    assert found["stp"] == pytest.approx(sum(found["speeds"].values()))
    assert found["antt"] == pytest.approx(sum(1 / speed for speed in found["speeds"].values()) / 3)
    assert found == gpufleet.partition(["a", "b", "a"], "p.csv", floors={"b": 0.5})


def test_it_says_when_a_split_is_not_worth_having(capsys):
    write("p.csv", CURVES + "c,0.25,1\nc,0.5,2\nc,1,2\n")
    assert "better run one after another" in command(capsys, "partition b b --profiles p.csv --no-report").out
    assert "b all but stops" in command(capsys, "partition c c b --profiles p.csv --no-report").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train serv", "no workload 'serv' among the examples.*Did you mean 'serve'"),
        ("a zzz --profiles p.csv", "no workload 'zzz' in the profiles. Choose from: a, b"),
        ("a lone --profiles lone.csv", "lone.csv, line 6: workload is 'lone'. Its curve needs two points"),
        ("whole whole --profiles whole.csv", "'whole' has one point"),
        (
            "train serve --floor train=0.7 --floor serve=0.4",
            r"floors cannot all be met.*120 SMs \(train 76, serve 44\)",
        ),
        ("train serve --floor train=0.5 --floor serve=0.5 --mechanism mig", "floors cannot all be met by any MIG"),
        ("train train serve --mechanism mig", "No MIG layout holds them all: train fits 3g, 4g, 7g"),
        ("embed " * 8 + "--mechanism mig", "at most 7 instances"),
        ("train --floor train=1 --gpu h100 --mechanism green-context", "need 136 SMs"),
        ("train train train", "more memory than the 40 GiB"),
        ("train --floor serve=0.1", "not one of the workloads"),
        ("train --floor train=25", "cannot be 25. Give a share"),
        ("train --floor train=nan", "cannot be nan"),
        ("train --floor train", "Write NAME=SHARE"),
        ("train --gpu v100", "Choose from a100-40gb"),
        ("train --gpu mi300x --mechanism mig", "cannot be split by mig. Choose from: cu-mask"),
        ("train --mechanism green", "--mechanism cannot be 'green'"),
        ("train --goal fair", "Did you mean 'fairness'"),
    ],
)
def test_bad_input_gets_a_clear_message(line, message, capsys):
    write("p.csv", CURVES)
    write("lone.csv", CURVES + "lone,1,3\n")
    write("whole.csv", "workload,slice,speed\nwhole,7g,3\n")
    result = command(capsys, f"partition {line}")
    assert result.code == 2
    assert re.search(message, result.err)
    assert not Path("gpufleet-out").exists()


def test_pasted_mig_settings_pick_a_different_instance_for_each_and_names_stay_text():
    hostile = "x\ntouch hit $(touch hit)"
    write("p.csv", f'workload,slice,speed\n"{hostile}",3g,1\n"{hostile}",7g,2\n')
    listing = "".join(f"  MIG 3g.20gb     Device  {index}: (UUID: MIG-{index}a-b)\n" for index in range(2))
    Path(write("nvidia-smi", f'#!/bin/sh\n[ "$1" != -L ] || echo "{listing}"')).chmod(0o755)
    text = gpufleet.partition([hostile] * 2, "p.csv", mechanism="mig")["settings"]
    # By its path, so that a real GPU is never touched.
    script = re.sub(r"(?m)^export .*", r"\g<0>; echo $CUDA_VISIBLE_DEVICES", text).replace("nvidia-smi", "./nvidia-smi")
    assert subprocess.check_output(["sh", "-c", script], text=True).split() == ["MIG-0a-b", "MIG-1a-b"]
    assert not Path("hit").exists()
