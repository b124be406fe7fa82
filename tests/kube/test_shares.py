"""Parts of a GPU through device plugins: HAMi's and Volcano's shares, and MIG slices."""

import pytest

from support.devices import HAMI_LOCK, HamiPlugin, hami_node
from support.kubernetes import gang, node, pod
from support.serving import until
from support.watching import held, placed, told

pytestmark = pytest.mark.live

MEMORY, CORES = "nvidia.com/gpumem", "nvidia.com/gpucores"


@pytest.mark.parametrize(
    ("case", "reasons"),
    [
        ("fraction", {"half": "also has the limit nvidia.com/gpu"}),
        ("vgpu", {"by-limit": "Volcano's device plugin has registered", "by-note": "volcano.sh/vgpu-number"}),
    ],
)
def test_a_share_that_no_node_can_carry_out_waits_and_says_why(kube, serve, case, reasons):
    kube.apply_case(case)
    serve()
    for name, words in reasons.items():
        told(kube, name, words)
    assert placed(kube, "whole") == {"whole": "gpu-1"}


def test_hamis_plugin_is_told_the_card_of_one_pod_at_a_time(kube, serve):
    kube.create(hami_node("n", 3), node("plain", 0))
    kube.create(*gang("g", 2, resources={MEMORY: 10_000, CORES: 20}), pod("kai", marks={"gpu-fraction": "0.5"}))
    with HamiPlugin(kube) as plugin:
        client = serve()
        until(lambda: len(plugin.served) == 3)
        kube.create(pod("whole", 2))
        until(lambda: "whole" in plugin.served)
        kube.create(pod("late", resources={MEMORY: 1}))
        told(kube, "late", "too few GPUs")
        shared = plugin.served["kai"].split(",")[0]
        others = "".join(f"{card},NVIDIA,40000,100:" for i in range(3) if (card := f"GPU-n-{i}") != shared)
        quarter = f"{shared},NVIDIA,10000,20:;"
        assert plugin.served == {
            "g-0": quarter,
            "g-1": quarter,
            "kai": f"{shared},NVIDIA,20000,0:;",
            "whole": f"{others};",
        }
        assert held(client) == {"n": 3, "plain": 0}
        kube.finish("kai")
        until(lambda: plugin.served.get("late") == f"{shared},NVIDIA,1,0:;")


def test_the_shares_of_hamis_own_scheduler_count_and_a_lock_whose_pod_is_gone_is_taken_over(kube, serve):
    host = hami_node("n")
    host["metadata"]["annotations"][HAMI_LOCK] = "2999-01-01T00:00:00Z,default,gone"
    marks = {"hami.io/vgpu-devices-allocated": "GPU-n-1,NVIDIA,30000,0:;"}
    kube.create(host, pod("theirs", marks=marks, resources={MEMORY: 30_000}, schedulerName="hami", nodeName="n"))
    kube.create(pod("both", 2, resources={MEMORY: 8000}))
    with HamiPlugin(kube) as plugin:
        client = serve()
        until(lambda: "both" in plugin.served)
        assert sorted(plugin.served["both"].split(":")) == [";", "GPU-n-0,NVIDIA,8000,0", "GPU-n-1,NVIDIA,8000,0"]
        until(lambda: client.fleet()["clusters"][0]["nodes"][0]["used"] == [0.2, 0.95])


def test_volcanos_plugin_is_told_in_its_own_annotations(kube, serve):
    number, memory = "volcano.sh/vgpu-number", "volcano.sh/vgpu-memory"
    host = node("n", 0, resources={number: "10", memory: "40000"})
    host["metadata"]["annotations"] = {"volcano.sh/node-vgpu-register": "GPU-0,10,40000,NVIDIA-A100,true,hami-core:"}
    kube.create(host, pod("p", 0, resources={number: 1, memory: 8000}))
    client = serve()
    placed(kube, "p")
    marks = kube.pods()["p"]["metadata"]["annotations"]
    assert marks["volcano.sh/devices-to-allocate"] == marks["volcano.sh/vgpu-ids-new"] == "GPU-0,NVIDIA,8000,0:"
    assert (marks["volcano.sh/vgpu-node"], marks["volcano.sh/bind-phase"]) == ("n", "allocating")
    until(lambda: held(client) == {"n": 0.2})


def test_every_mig_slice_of_two_cards_is_used_and_they_count_as_two_gpus(kube, serve):
    large, small = "nvidia.com/mig-4g.40gb", "nvidia.com/mig-3g.40gb"
    kube.create(node("n", 0, resources={large: "2", small: "2"}))
    kube.create(*(pod(f"small-{i}", 0, resources={small: 1}) for i in range(2)))
    client = serve()
    placed(kube, "small-0", "small-1")
    kube.create(pod("third", 0, resources={small: 1}))
    told(kube, "third", f"run out of {small}")
    kube.create(*(pod(f"large-{i}", 0, resources={large: 1}) for i in range(2)))
    placed(kube, "large-0", "large-1")
    until(lambda: held(client) == {"n": pytest.approx(2, abs=0.01)})
