"""The alert rules, checked by promtool. Each has series on which it fires, and similar ones on which it must not."""

import shutil
import subprocess

import pytest
import yaml

from support.manual import ROOT, text_of
from support.needs import missing
from support.serving import saved

FILE = ROOT / "deploy/chart/monitoring/alerts.yaml"
RULES = [rule for group in yaml.safe_load(FILE.read_text())["groups"] for rule in group["rules"]]


def waits(hours, jobs_a_minute=1):
    bucket = 'job_wait_seconds_bucket{team="a",le="%s"}'
    series = {bucket % f"{bound * 3600}.0": f"0+{jobs_a_minute * (hours <= bound)}" for bound in (4, 8, 24)}
    return series | dict.fromkeys([bucket % "+Inf", 'job_wait_seconds_count{team="a"}'], f"0+{jobs_a_minute}")


def passes(seconds):
    return {
        f'pass_duration_seconds_bucket{{le="{le}"}}': f"0+{int(seconds <= le)}" for le in (1, 2.5, 10, float("inf"))
    }


def idle(gpus, cause):
    return {"gpus": 100, 'gangs_that_fit{gpus="1"}': gpus, f'jobs_waiting{{cause="{cause}"}}': 1}


def budget(amount, charged):
    return {'team_budget{team="a",unit="money"}': amount, 'team_budget_charged{team="a",unit="money"}': charged}


# For each alert, the case in which it fires and then those in which it is silent. "0+2" rises by two a minute.
CASES = {
    "Down": [{'up{instance="a"}': 0}, {'up{instance="a"}': 0, 'up{instance="b"}': 1}],
    "ClusterDown": [{"cluster_up": 0}, {"cluster_up": 1}, {"cluster_up": "1x87 0"}],
    "ReloadFailed": [{"reload_failed": 1}, {"reload_failed": 0}],
    "DiskNearlyFull": [{"disk_free_bytes": free, "disk_size_bytes": 100} for free in (9, 11)],
    "DiskFull": [{"disk_full": 1}, {"disk_full": 0}],
    "SlowPasses": [passes(5), passes(2)],
    "ApiErrors": [{f'http_answers_total{{status="{status}"}}': "0+1"} for status in (500, 401)],
    "WebhookFailing": [{"webhook_oldest_seconds": age} for age in (1000, 60)],
    "WebhookDropped": [{'webhook_messages_total{result="dropped"}': count} for count in ("0x60 1", 5)],
    "JobsWaitBesideIdleGpus": [idle(30, "fragmentation"), idle(5, "fragmentation"), idle(30, "team-limit")],
    "LongWaits": [waits(12), waits(6), waits(12, jobs_a_minute=0.02)],
    "JobWaitsForDays": [{"oldest_waiting_seconds": days * 86400} for days in (4, 2)],
    "StartsFailing": [{'events_total{kind="failed-start"}': f"0+{rate}"} for rate in (1, 0.1)],
    "ManyNodesClosed": [{"nodes": 100, "nodes_closed": closed} for closed in (30, 10)],
    "SpendingCapNearlyUsed": [{"cap": 100, "cap_charged": 95}, {"cap": 100, "cap_charged": 85}],
    "BudgetNearlyUsed": [budget(100, 95), budget(100, 85), budget(0, 5)],
}


def series_of(name, values):
    metric, _, labels = name.rstrip("}").partition("{")
    metric = metric if metric == "up" else f"gpufleet_{metric}"
    return {"series": f'{metric}{{job="gpufleet",{labels}}}', "values": f"{values}x90"}


def promtool_test(alert, series, fires):
    firing = f'count(ALERTS{{alertname="Gpufleet{alert}",alertstate="firing"}})'
    return {
        "name": f"{alert} {'fires' if fires else 'is silent'} on {series}",
        "interval": "1m",
        "input_series": [series_of(*each) for each in series.items()],
        "promql_expr_test": [{"expr": firing, "eval_time": "90m", "exp_samples": [{"value": 1}] * fires}],
    }


@pytest.mark.live
def test_each_alert_fires_when_it_should_and_only_then():
    if not shutil.which("promtool"):
        missing("no promtool on PATH; `make test-live` installs it")
    subprocess.run(["promtool", "check", "rules", FILE], check=True)
    tests = [promtool_test(alert, case, case is cases[0]) for alert, cases in CASES.items() for case in cases]
    subprocess.run(["promtool", "test", "rules", saved({"rule_files": [str(FILE)], "tests": tests})], check=True)


def test_each_alert_has_its_cases_a_remedy_and_a_line_in_the_docs():
    assert [rule["alert"] for rule in RULES] == [f"Gpufleet{alert}" for alert in CASES]
    for rule in RULES:
        assert rule["annotations"].keys() == {"summary", "remedy"}
        assert f"`{rule['alert']}`" in text_of("monitoring.md")
