"""The Helm chart, installed into the real API server. The service then runs under the chart's account."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

import gpufleet
from gpufleet.service.access.sign_in.settings import SignInSettings, read_sign_in

from support.build import write
from support.kubernetes import DEPLOY, job, node, pod
from support.needs import missing
from support.serving import saved, until
from support.watching import placed, reaches

pytestmark = pytest.mark.live

ACCOUNT = "system:serviceaccount:tools:fleet"


@pytest.fixture(autouse=True)
def _helm():
    if not shutil.which("helm") or not shutil.which("promtool"):
        missing("no helm or promtool on PATH; `make test-live` installs them")


@contextmanager
def installed(kube, **values):
    def helm(*words):
        command = ["helm", f"--kubeconfig={kube.admin_config}", "--namespace=tools", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert not done.returncode, done.stderr
        assert "Warning" not in done.stderr

    namespace = {"name": "tools", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}
    kube.kubectl("apply", "-f", saved({"apiVersion": "v1", "kind": "Namespace", "metadata": namespace}, "ns.yaml"))
    helm("install", "fleet", DEPLOY / "chart", "--values", saved(values, "values.yaml"))
    try:
        yield helm
    finally:
        helm("uninstall", "fleet")


def serve_as_installed(kube, **options):
    """With the chart's fleet file, and a token of its account in place of the one that a pod is given."""
    fleet = yaml.safe_load(kube.call("GET", "/api/v1/namespaces/tools/configmaps/fleet")["data"]["fleet.yaml"])
    config = yaml.safe_load(kube.admin_config.read_text())
    config["users"][0]["user"]["token"] = kube.kubectl("-n", "tools", "create", "token", "fleet").strip()
    fleet["clusters"][0]["backend"]["kubeconfig"] = saved(config, "account.config")
    return gpufleet.serve(saved(fleet), port=0, rate_limit=1000, **options)


def writes(kube, namespace):
    """The resources that the account may change there, beyond what every account may."""
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    answer = kube.kubectl(
        "create", f"--as={ACCOUNT}", "--validate=false", "-f", saved(review, "review.yaml"), "-o", "yaml"
    )
    rules = yaml.safe_load(answer)["status"]["resourceRules"]
    changing = (rule["resources"] for rule in rules if set(rule["verbs"]) - {"get", "list", "watch"})
    assert not any({"*", "secrets"} & set(rule["resources"]) for rule in rules)
    return {name for names in changing for name in names if not name.startswith("selfsubject")}


def test_the_service_runs_under_the_charts_account_and_an_upgrade_keeps_its_certificate(kube):
    values = {"backend": {"namespaces": {"*": ["vision"], "ada": "speech"}}, "fleet": {"teams": [{"name": "vision"}]}}
    with installed(kube, **values) as helm, serve_as_installed(kube):
        client = gpufleet.Client()
        kube.create(node("a"), pod("plain", 4))
        placed(kube, "plain")
        submitted = client.submit(saved(job("mine", 4), "job.yaml"))["job"]
        assert reaches(client, submitted["id"], "running")["team"] == "vision"
        client.cancel("main/default/plain")
        until(lambda: "plain" not in kube.pods())
        assert kube.call("GET", "/apis/coordination.k8s.io/v1/namespaces/tools/leases/fleet")["spec"]["holderIdentity"]
        assert writes(kube, "speech") - (elsewhere := writes(kube, "default")) == {"jobs"}
        assert not elsewhere & {"pods", "nodes", "leases"}

        secret = "/api/v1/namespaces/tools/secrets/fleet-self-signed"
        before = kube.call("GET", secret)["data"]
        helm("upgrade", "fleet", DEPLOY / "chart", "--reuse-values", "--set=rbac.hami=true,rbac.deadlines=true")
        assert kube.call("GET", secret)["data"] == before
        assert writes(kube, "default") - elsewhere == {"pods", "nodes"}


def test_a_shadow_may_change_only_its_lease(kube):
    kube.create(node("a"), pod("theirs", schedulerName="other"))
    with installed(kube, shadow=True, backend={"namespaces": {"*": "tools"}}), serve_as_installed(kube, shadow=True):
        reaches(gpufleet.Client(), "main/default/theirs", "waiting")
        assert writes(kube, "tools") == {"leases"}


def rendered(**values):
    words = ["helm", "template", "fleet", DEPLOY / "chart", "--namespace=tools", "--kube-version=1.34.0"]
    text = subprocess.check_output([*words, "--values", saved(values, "values.yaml")])
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def test_the_service_is_given_its_sign_in_file_and_its_secret(kube):
    settings = {"url": "https://fleet.test", "issuer": "https://login.test", "client_id": "0123"}
    settings["groups"] = {"staff": {}, "vision": {"teams": ["vision"], "max_priority": 2_000_000}}
    with installed(kube, signIn=settings, secrets=["oidc"]) as helm:
        files = kube.call("GET", "/api/v1/namespaces/tools/configmaps/fleet")["data"]
        assert read_sign_in(Path(write("sign-in.yaml", files["sign-in.yaml"]))) == SignInSettings(**settings)
        deployment = "/apis/apps/v1/namespaces/tools/deployments/fleet"
        template = kube.call("GET", deployment)["spec"]["template"]
        (container,) = template["spec"]["containers"]
        assert "--sign-in=/etc/gpufleet/sign-in.yaml" in container["args"]
        assert container["volumeMounts"][-1]["mountPath"] == "/etc/gpufleet-secrets/oidc"
        assert template["spec"]["volumes"][-1]["secret"] == {"secretName": "oidc", "defaultMode": 0o440}
        helm("upgrade", "fleet", DEPLOY / "chart", "--reuse-values", "--set=signIn.session=1h")
        assert kube.call("GET", deployment)["spec"]["template"] != template


def test_the_monitoring_objects_name_the_charts_own_service():
    made = rendered(monitoring={"serviceMonitor": True, "rules": True, "grafana": True, "tokenSecret": "scrape"})
    service, monitor = made["Service", "fleet"], made["ServiceMonitor", "fleet"]["spec"]
    (endpoint,) = monitor["endpoints"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    assert endpoint["tlsConfig"]["serverName"] == "fleet.tools.svc"
    assert endpoint["relabelings"] == [
        {"action": "keep", "sourceLabels": ["__meta_kubernetes_pod_ready"], "regex": "true"}
    ]
    authority = endpoint["tlsConfig"]["ca"]["secret"]
    assert authority["key"] in made["Secret", authority["name"]]["data"]

    rules = made["PrometheusRule", "fleet"]["spec"]
    subprocess.run(["promtool", "check", "rules", saved(rules, "rules.yaml")], check=True)
    for rule in (rule for group in rules["groups"] for rule in group["rules"]):
        assert rule["expr"].count('{job="fleet", namespace="tools"') == rule["expr"].count("{") > 0
    dashboard = made["ConfigMap", "fleet-grafana"]["data"]["gpufleet.json"]
    assert dashboard == (DEPLOY / "chart/monitoring/grafana.json").read_text()


def test_the_plain_manifests_are_what_the_chart_renders(tmp_path):
    subprocess.run([DEPLOY / "render", tmp_path], check=True)
    for name in ("rbac.yaml", "gpufleet.yaml"):
        assert (DEPLOY / name).read_text() == (tmp_path / name).read_text(), "Edit the chart, and run deploy/render."
