"""The guides from shadow mode to taking over and back, followed on real clusters."""

import pytest

from support.kubernetes import node
from support.manual import follow, text_of
from support.serving import Process, until
from support.slurm import Slurm

pytestmark = pytest.mark.live


def test_the_guide_for_kubernetes(kube, capsys, monkeypatch):
    kube.create(node("a"), node("b"))
    monkeypatch.setenv("KUBECONFIG", str(kube.admin_config))
    monkeypatch.setenv("KUBECACHEDIR", "cache")
    printed = follow(text_of("walkthrough-kubernetes.md"), capsys)
    assert "shadow" in printed.casefold()
    assert "Submitted job 1." in printed
    with Process("--fleet=fleet.yaml"):
        until(lambda: sorted(kube.placed().values()) == ["a", "b"])


def test_the_guide_for_slurm(capsys, monkeypatch):
    with Slurm(nodes=1) as slurm:
        monkeypatch.setenv("SLURM_CONF", str(slurm.conf))
        busy = slurm.sbatch("--gpus=8")
        until(lambda: slurm.jobs("running"))
        printed = follow("## 3" + text_of("walkthrough-slurm.md").partition("## 3")[2], capsys)
        assert "Submitted job 1." in printed
        assert "handed back 1 waiting" in printed
        slurm.run("scancel", busy)
        until(lambda: set(slurm.jobs("running")) - {busy})
