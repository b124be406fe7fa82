"""A real Prometheus, configured as the docs say, scrapes a real service. Every query must find its data there."""

import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import chdir, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

import gpufleet

from support.manual import ROOT, text_of
from support.needs import missing
from support.serving import free_port, saved, until

pytestmark = pytest.mark.live

FOLDER = ROOT / "deploy/chart/monitoring"
DASHBOARD = json.loads((FOLDER / "grafana.json").read_text())


def fleet_with_everything(nowhere):
    """Its cloud and its webhook are at an address that refuses connections."""
    config = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}]}
    config |= {"clusters": [{"name": "c", "cluster": {"server": nowhere}}], "users": [{"name": "c", "user": {}}]}
    cloud = {"kind": "kubernetes", "kubeconfig": saved(config, "cloud.config")}
    return {
        "clusters": [{"name": "lab", "nodes": [{"count": 1, "gpus": 2}], "backend": {"kind": "local"}}],
        "clouds": [{"name": "burst", "price_per_gpu_hour": 2, "backend": cloud}],
        "spending_cap": {"amount": 100},
        "teams": [{"name": "vision", "quota": 2, "budget": {"gpu_hours": 100}}],
        "webhooks": [{"name": "chat", "url": nowhere}],
    }


@contextmanager
def prometheus_of(service):
    token = gpufleet.Client(state="state").create_token("prometheus", read_only=True)["secret"]
    Path("gpufleet.token").write_text(f"{token}\n")
    shutil.copy(FOLDER / "alerts.yaml", ".")
    example = re.search(r'(?s)title="prometheus.yaml"\n(.*?)```', text_of("monitoring.md"))[1]
    config = yaml.safe_load(example.replace("127.0.0.1:8470", service.address.removeprefix("http://")))
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    address = f"127.0.0.1:{free_port()}"
    words = ["prometheus", f"--config.file={saved(config, 'prometheus.yaml')}", f"--web.listen-address={address}"]
    with (
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60) as client,
        subprocess.Popen([*words, "--storage.tsdb.path=samples", "--log.level=warn"]) as process,
    ):

        def ask(path, **query):
            """The answer's data, or None while Prometheus is starting."""
            assert process.poll() is None
            try:
                answer = client.get(path, params=query)
            except httpx.ConnectError:
                return None
            return None if answer.status_code == 503 else answer.raise_for_status().json()["data"]

        try:
            yield ask
        finally:
            process.kill()


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    if not shutil.which("prometheus"):
        missing("no prometheus on PATH; `make test-live` installs it")
    with chdir(tmp_path_factory.mktemp("prometheus")), socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        fleet = saved(fleet_with_everything(f"http://127.0.0.1:{nowhere.getsockname()[1]}"))
        with gpufleet.serve(fleet, "fifo", state="state", port=0) as service, prometheus_of(service) as ask:
            until(lambda: ask("/label/job/values", **{"match[]": "gpufleet_passes_total"}))
            client = gpufleet.Client(state=Path("state").absolute())
            asks = {"gpus": 2, "team": "vision", "time_limit": "1h"}
            jobs = [client.submit(["sleep", "300"], **asks)["job"]["id"] for _ in range(2)]
            try:
                until(lambda: values(ask, 'gpufleet_job_wait_seconds_count{team="vision"} == 1'))
                until(lambda: values(ask, 'gpufleet_jobs{phase="waiting"} == 1'))
                yield ask
            finally:
                for job in reversed(jobs):
                    client.wait(client.cancel(job)["id"], 60)


def values(ask, query):
    return [float(series["value"][1]) for series in ask("/query", query=query)["result"]]


def filled_in(query, variables):
    return re.sub(r"\$(\w+)", lambda found: variables[found[1]], query)


def test_every_query_of_the_grafana_dashboard_returns_data(ask):
    chosen, everything = {"__rate_interval": "4m"}, {}
    for variable in (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(variable["query"], chosen)).groups()
        chosen[variable["name"]] = ask(f"/label/{label}/values", **{"match[]": series})[-1]
        everything[variable["name"]] = variable.get("allValue", chosen[variable["name"]])
    assert [chosen[name] for name in ("job", "cluster", "team")] == ["gpufleet", "lab", "vision"]

    targets = [(panel["title"], target) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    # Grafana's window is four of these intervals. Its default, 15 s, leaves one sample of Prometheus's default, 1 min.
    assert {target.get("interval") for _, target in targets if "$__rate_interval" in target["expr"]} == {"1m"}
    queries = [(title, target["expr"]) for title, target in targets]
    assert len(queries) == json.dumps(DASHBOARD).count('"expr"') > 30
    for variables in (chosen, chosen | everything):
        found = {(title, query): values(ask, filled_in(query, variables)) for title, query in queries}
        assert [key for key, numbers in found.items() if not numbers or not all(map(math.isfinite, numbers))] == []
        shown = {title: numbers for (title, _), numbers in found.items()}
        assert [shown[title] for title in ("GPUs held", "Jobs running", "Jobs waiting", "Clusters down")] == [[1]] * 4


def test_every_series_that_an_alert_reads_exists_and_the_silent_cloud_raises_one(ask):
    rules = [rule for group in ask("/rules")["groups"] for rule in group["rules"]]
    selectors = {selector for rule in rules for selector in re.findall(r"\w+\{.*?\}", rule["query"])}
    assert len(selectors) >= len(rules)
    assert [selector for selector in selectors if not values(ask, selector)] == []

    def summaries():
        return [alert["annotations"]["summary"] for alert in ask("/alerts")["alerts"]]

    until(lambda: "burst does not answer gpufleet, and gets no new jobs." in summaries())


def test_the_docs_list_exactly_the_metrics_that_there_are(ask):
    names = ask("/label/__name__/values", **{"match[]": '{__name__=~"gpufleet_.*"}'})
    published = {re.sub(r"^gpufleet_|_(bucket|count|sum)$", "", name) for name in names}
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", text_of("monitoring.md").partition("## Metrics")[2])
    assert set(re.findall(r"`(\w+)`", "".join(first_cells))) == published
