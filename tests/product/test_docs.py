"""The docs' examples run, and their tables agree with the code."""

import re
import shutil
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import gpufleet
from gpufleet import simulate
from gpufleet.formats.fleet.tables import SINFO
from gpufleet.formats.trace.importers.sacct import EXPORT
from gpufleet.model.reason import Cause
from gpufleet.policy import ChooseCluster, Place, registry
from gpufleet.policy.presets import PRESETS
from gpufleet.study.inputs import as_recipes

from support.build import column, command, fleet_of, trace_of
from support.manual import ROOT, follow, text_of

EXAMPLE = ROOT / "examples" / "small-first"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def stages_of(policy, pairs=""):
    return registry.describe(as_recipes([policy], dict(pair.split("=") for pair in pairs.split()))[0])


@pytest.mark.parametrize(
    "page",
    [
        "inputs",
        "importing",
        "planning",
        "networks",
        "routes",
        "clouds",
        "sharing",
        "speeds",
        "topology",
        "python",
    ],
)
@pytest.mark.usefixtures("quick_demo")
def test_the_examples_run(page, capsys):
    follow(text_of(f"{page}.md").partition("## The runtime")[0], capsys)


@pytest.mark.usefixtures("quick_demo")
def test_getting_started_asks_about_a_job_that_waited(capsys):
    assert "It was expected to start" in follow(text_of("getting-started.md"), capsys)


def test_the_readmes_commands_run(capsys):
    gpufleet.generate("jobs.csv", jobs=60, gpus=128, load=0.5)
    for line in re.findall(r"^gpufleet (\w+ jobs.csv.*)", PAGES[0].read_text(encoding="utf-8"), re.MULTILINE):
        assert command(capsys, line).code == 0
    assert {"report.html", "plan.html"} <= {path.name for path in Path("gpufleet-out").iterdir()}


def test_the_commands_for_slurms_history_are_those_that_are_tested():
    assert EXPORT in text_of("importing.md")
    assert EXPORT in text_of("walkthrough-slurm.md")
    assert SINFO in text_of("importing.md")


def test_every_public_name_is_documented():
    assert [name for name in gpufleet.__all__ if f"`{name}" not in text_of("python.md")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_table_of_presets_is_right():
    listed = dict(re.findall(r"^\| `([\w-]+)` \| (?:`(.*?)` )?\|", text_of("policies.md"), re.MULTILINE))
    assert {name: stages_of("fifo", pairs) for name, pairs in listed.items()} == {
        name: stages_of(name) for name in PRESETS
    }


def test_the_table_of_stages_has_every_setting_with_its_default():
    listed = dict(re.findall(r"^\| `(\w+=[\w-]+)` \| (?:`(.*?)` )?\|", text_of("policies.md"), re.MULTILINE))
    assert set(listed) == {f"{step}={name}" for step, all_ in registry.BUILT_IN.items() for name in all_ if all_[name]}
    for stage, pairs in listed.items():
        step = stage.partition("=")[0]
        defaults = stages_of("fifo", stage)[step]
        assert len(defaults) == 1 + len(pairs.split())
        assert stages_of("fifo", " ".join([stage, *(f"{step}.{pair}" for pair in pairs.split())]))[step] == defaults


def test_every_cause_is_explained():
    assert [cause for cause in Cause if f"`{cause}`" not in text_of("concepts.md")] == []


@pytest.fixture
def small_first(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    point = EntryPoint("order.small-first", "small_first:SmallFirst", "gpufleet.stages")
    monkeypatch.setattr(registry, "entry_points", lambda group: [point])


def test_the_walk_through_for_a_new_policy(small_first, capsys):
    Path("small-first").mkdir()
    follow(re.sub(r"--repeats \d", "--workers 1", text_of("walkthrough-policy.md")), capsys)
    for name in ("small_first.py", "pyproject.toml"):
        assert Path("small-first", name).read_text() == (EXAMPLE / name).read_text()


def test_the_walk_through_for_slurm_up_to_its_replay(capsys):
    shutil.copytree(ROOT / "tests/slurm_site/recorded/site", ".", dirs_exist_ok=True)
    assert "In reality" in follow(text_of("walkthrough-slurm.md").partition("## 3")[0], capsys)


def test_the_example_stage_works_through_an_entry_point(small_first):
    trace = trace_of([("busy", 0, 100, 8), ("large", 1, 10, 8), ("small", 50, 10, 1)])
    for patience, first in ((1000, "small"), (60, "large")):
        run = simulate(trace, fleet_of([8]), "fifo", settings={"order": "small-first", "order.patience": patience})
        assert column(run, "start_time")[first] == 100


@dataclass
class Emptiest(Place):
    """Written against the documented names alone."""

    uses_estimates = True

    def pick(self, entry, cluster, nodes, piece):
        assert entry.job.request.cpus == entry.job.request.memory == 0
        assert self.state.time_left(entry, 0.5) > entry.ran(self.state.now) == 0
        fitting = [node for node in cluster.members(nodes) if node.fits(piece) and node.cpus and node.memory]
        return min(((node.size - node.idle, node, None) for node in fitting), key=lambda each: each[0], default=None)


class Largest(ChooseCluster):
    def score(self, entry, cluster, node_score):
        return -cluster.gpus - cluster.idle + (cluster.name == "west") * self.state.random.random()


def test_stages_for_nodes_and_clusters_need_only_the_documented_names(monkeypatch):
    monkeypatch.setitem(registry.BUILT_IN["place"], "emptiest", Emptiest)
    monkeypatch.setitem(registry.BUILT_IN["cluster"], "largest", Largest)
    trace, fleet = (
        trace_of([("a", 0, 10, 1), ("b", 1, 10, 1), ("c", 2, 10, 16)]),
        fleet_of({"east": [8], "west": [8, 8]}),
    )
    run = simulate(trace, fleet, "fifo", settings={"place": "emptiest", "cluster": "largest"})
    assert run.allocations["node"].to_list()[:2] == ["west0", "west1"]
    assert gpufleet.why("c", run)["outlook"]["expected_start"] > 2


def test_every_file_that_the_architecture_names_exists():
    text = text_of("architecture.md")
    paths = [path for path in re.findall(r"`([\w/]+(?:\.py|/))`", text) if path.count("/") and path != "lhrs/"]
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / "src" / "gpufleet" / path).exists()] == []
