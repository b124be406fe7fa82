"""`doctor` on a real API server."""

import pytest
import yaml

import gpufleet
from gpufleet.backends.kubernetes.rights import Purpose, all_rights

from support.doctor import assert_finds, diagnose, follow_remedies
from support.kubernetes import DEPLOY, node, pod
from support.serving import backend_of, saved
from support.watching import placed

H100 = {"nvidia.com/gpu.product": "H100"}


def test_the_roles_grant_exactly_the_rights_that_are_checked():
    roles = [each for each in yaml.safe_load_all((DEPLOY / "rbac.yaml").read_text()) if each["kind"].endswith("Role")]
    granted = {
        (role["metadata"]["name"].removeprefix("gpufleet-"), verb, group, resource, name)
        for role in roles
        for rule in role["rules"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
    }
    role_of = {Purpose.DEADLINES: "schedule", Purpose.HAMI: "schedule"}
    named = (right._replace(name="gpufleet") if right.purpose is Purpose.LEAD else right for right in all_rights())
    assert granted == {(role_of.get(right.purpose, right.purpose.value), *right[1:5]) for right in named}


@pytest.mark.live
def test_an_account_with_no_rights_can_schedule_once_the_remedies_are_followed(kube):
    kube.create(node("a", labels=H100))
    kube.call("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "new"}})
    config = yaml.safe_load(kube.admin_config.read_text())
    token = kube.call("POST", "/api/v1/namespaces/default/serviceaccounts/new/token", {"spec": {}})["status"]["token"]
    config["users"][0]["user"]["token"] = token
    backend = backend_of(kube, kubeconfig=saved(config, "new.config"), lease="default/new")
    admin = {"KUBECONFIG": str(kube.admin_config), "KUBECACHEDIR": str(kube.folder / "cache")}

    [reading] = assert_finds(diagnose(backend, shadow=True), ("failed", "default:new may not list, watch nodes, pods"))
    assert "podgroups.scheduling.volcano.sh" in reading.text
    assert "rayclusters" not in reading.text  # which this cluster does not serve
    lacking = "list, watch", "create pods/binding", "create, patch, delete jobs.batch in default", "named new"
    follow_remedies(assert_finds(diagnose(backend), *(("failed", each) for each in lacking)), **admin)
    follow_remedies(assert_finds(diagnose(backend), ("failed", "The Lease default/new does not exist")), **admin)
    with gpufleet.serve("fleet.yaml", port=0):
        kube.create(pod("p"))
        placed(kube, "p")
        assert_finds(diagnose(backend))

    cloud = {"name": "sky", "price_per_gpu_hour": 1, "backend": {"cluster": "c", "selector": {"pool": "rented"}}}
    renting = diagnose(backend, {"clouds": [cloud], "spending_cap": {"amount": 9}})
    patching, _ = assert_finds(renting, ("failed", "may not patch pods."), ("warning", "selector of the cloud sky"))
    assert ("rbac.deadlines=true" in patching.remedy, patching.commands) == (True, ())


@pytest.mark.live
def test_labels_that_are_missing_or_match_nothing(kube):
    backend = backend_of(kube, levels=["rack"], lease="gpufleet/gpufleet")
    assert_finds(diagnose(backend), ("failed", "No owned node offers a GPU"))
    kube.create(node("a", labels={**H100, "rack": "1"}), node("b"), node("c", 0, labels=H100), node("cpu", 0))
    fleet = {"teams": [{"name": "vision", "node_selector": {"pool": "vision"}}], "gpu_weights": {"A100": 0.5}}
    assert_finds(
        diagnose(backend, fleet),
        ("warning", "The type of GPU is unknown on b,"),
        ("warning", "The leaf switch of b is unknown"),
        ("warning", "No GPU is advertised by c,"),
        ("failed", "No node has pool=vision"),
        ("warning", "`gpu_weights` names A100"),
    )
    labels = {"nvidia.com/gpu.product": "A100", "rack": "2", "pool": "vision"}
    kube.call("PATCH", "/api/v1/nodes/b", {"metadata": {"labels": labels}})
    kube.call("DELETE", "/api/v1/nodes/c")
    assert_finds(diagnose(backend, fleet))
    assert_finds(
        diagnose(backend | {"levels": ["rakc"], "namespaces": {"ada": "visoin"}}),
        ("failed", "jobs.batch in visoin"),
        ("failed", "The namespace visoin"),
        ("warning", "rakc"),
    )
