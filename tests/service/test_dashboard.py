"""The dashboard, in a real browser. The tests share one fleet, and each leaves it as it found it."""

import re
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

import gpufleet
from gpufleet.backends.base import Phase
from gpufleet.model.units import HOUR

from support.dashboard import HOSTILE, PHONE, Reader, job_path, small_site
from support.serving import saved, until
from support.stand_in import StandIn, serve_stand_ins


@pytest.fixture(scope="module")
def browser(chromium):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*quiet, "--disable-gpu"])
    expect.set_options(timeout=5_000)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with small_site(tmp_path_factory.mktemp("site") / "state") as site:
        yield site


@pytest.fixture(scope="module")
def tab(browser, site):
    """One for all the tests, since a new one costs a second."""
    reader = Reader(browser, site.address)
    reader.page.goto(site.address)
    return reader


@pytest.fixture
def signed_in(tab, site):
    def as_user(user, path="", heading="GPUs held"):
        if tab.page.evaluate("sessionStorage.token") != site.tokens[user]:
            if tab.page.evaluate("sessionStorage.token"):
                tab.page.evaluate("document.getElementById('sign-out').click()")
            tab.sign_in(site.tokens[user])
        tab.go(path, heading)
        return tab

    yield as_user
    problems, tab.problems[:] = [*tab.problems], []
    assert problems == []


@pytest.fixture
def elsewhere(browser):
    """A reader of another service."""
    with ExitStack() as stack:

        def read(service):
            reader = Reader(browser, stack.enter_context(service).address)
            stack.callback(lambda: reader.page.close() or (reader.problems and pytest.fail(str(reader.problems))))
            reader.page.goto(service.address)
            return reader

        yield read


def refresh(reader):
    """As when the reader comes back to the tab, which spares a test the pause between refreshes."""
    reader.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


_RANGE = re.compile(r"Expected start(within|in [\d.]+ \w+ to) [\d.]+ \w+")
PAGES = {
    "overview": (
        "",
        "45.5 of 60 GPUs held, and 3 jobs waiting for 52",
        ["of the cap of $500", "starts on lab-0", "at 20 USD an hour"],
    ),
    "mine": ("mine", "My jobs", ["private-finetune", "too few GPUs are free"]),
    "queue": ("queue", "Queue 3 jobs", ["vit-giant", "closed node: west-0 of west (drained)"]),
    "running": ("running", "Running 8 jobs", ["east: east-0, east-1", "another scheduler's", "sky"]),
    "ended": ("ended", "Ended", ["exit code 1", "succeeded"]),
    "teams": (
        "teams",
        "Teams 4 teams",
        ["vision", "on average", "Limit24", "Budget of 1,000 GPU-hours", "Budget of $2,000"],
    ),
    "nodes": ("nodes", "Nodes 8 nodes", ["drained", "Resume", "6.5 of 8"]),
    "node": (f"nodes/west/{quote(HOSTILE)}", HOSTILE, ["5 of 8", "A100"]),
    "waiting-job": (
        "jobs/{0.waiting}",
        "Job 2",
        ["Too few GPUs are free", _RANGE, "Ahead of it", "east/big"],
    ),
    "running-job": ("jobs/{0.running}", "Job 1", ["epoch 1 loss 2.31 100% <img", "on lab-0 of lab", "still under way"]),
    "ended-job": ("jobs/west/crashed/", "Job west/crashed", ["exit code 1", "west keeps this job's output"]),
}


@pytest.mark.parametrize("name", PAGES)
def test_each_page_shows_users_text_as_text_and_is_accessible_at_both_widths_in_both_themes(signed_in, site, name):
    path, heading, texts = PAGES[name]
    reader = signed_in("admin", path.format(site), heading)
    for text in (HOSTILE, *texts):
        reader.sees(text)
    assert reader.page.locator("img").count() == 0
    reader.check_looks(name)


def test_the_keyboard_alone_reaches_every_page_and_drains_resumes_and_cancels(signed_in, site):
    reader = signed_in("admin")
    keyboard = reader.page.keyboard
    for name in ("My jobs", "Queue", "Running", "Ended", "Teams", "Nodes"):
        reader.page.focus("#skip")
        reader.choose(name)
        expect(reader.page.locator("#page h1", has_text=name)).to_be_focused()
        reader.tab_to(reader.page.get_attribute("#search", "aria-label"))
    keyboard.insert_text("east-2")
    reader.sees("Nodes 1 node", "#page h1")
    for verb, closed, after in (("Drain", "drained", "Resume"), ("Resume", "", "Drain")):
        reader.choose(f"{verb} east-2") if verb == "Drain" else keyboard.press("Enter")
        reader.choose(f"{verb} the node")
        expect(reader.page.get_by_label(f"{after} east-2")).to_be_focused()
        assert site.admin.nodes(name="east-2")["nodes"][0]["closed"] == closed
    keyboard.press("Shift+Tab")
    keyboard.press("Enter")
    reader.sees("conformer")
    reader.choose("east/asr")
    reader.sees("Job east/asr", "#page h1")

    job = site.owner.submit(["true"], gpus=4)["job"]["id"]
    reader.go(f"jobs/{job}", f"Job {job}")
    reader.choose("Cancel job")
    assert reader.focused() == "Go back"
    reader.check_looks("cancel")
    keyboard.press("Escape")
    assert (reader.focused(), site.owner.job(job)["phase"]) == ("Cancel job", "waiting")
    keyboard.press("Enter")
    reader.choose("Cancel the job")
    reader.sees("cancelled", "#page .badge")
    assert site.owner.job(job)["phase"] == "cancelled"
    expect(reader.page.locator("#page h1")).to_be_focused()


def test_a_user_can_neither_read_nor_find_nor_cancel_anothers_job(signed_in, site):
    reader = signed_in("grace", "running", "Running")
    reader.sees("conformer")
    assert "private-finetune" not in reader.page.content()
    assert reader.page.locator("td.first a").all_inner_texts() == ["east/asr", "east/notebook"]
    reader.page.fill("#search", "finetune")
    reader.sees("No job matches.")
    reader.go(f"jobs/{site.running}", "Not allowed")
    assert not re.search("epoch|finetune|Cancel job", reader.page.inner_text("body"))
    reader.check_looks("refused")
    for user, path, heading in (("grace", job_path("east/asr"), "east/asr"), ("viewer", "nodes", "Nodes")):
        assert signed_in(user, path, heading).page.locator("#page button").count() == 0
    assert signed_in("owner", f"jobs/{site.running}", "Job").page.get_by_text("Cancel job").is_visible()


def test_a_shared_link_reload_and_back_keep_the_page_its_search_and_the_position(signed_in, site):
    reader = signed_in("admin")
    page = reader.page
    page.click("#sign-out")
    page.goto(f"{site.address}/#/running?search=east")
    reader.sign_in("gpufleet_wrong")
    reader.sees("unknown", "#problem")
    reader.check_looks("sign-in")
    reader.sign_in(site.tokens["admin"])
    reader.sees("Running 5 jobs")
    page.set_viewport_size(PHONE)
    page.get_by_role("link", name="east/notebook").scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    page.get_by_role("link", name="east/notebook").click()
    reader.sees("Job east/notebook")
    page.reload()
    reader.sees("Job east/notebook")
    page.go_back()
    reader.sees("Running 5 jobs")
    assert (page.input_value("#search"), page.evaluate("scrollY")) == ("east", position)
    assert position > 0
    for path in ("jobs/404", "nodes/east/none", "constructor", "jobs/%E0%A4"):
        reader.go("queue", "Queue")
        reader.go(path, "Not found")


def test_updates_go_on_while_text_is_selected_and_keep_the_selection_focus_and_position(signed_in, site):
    reader = signed_in("admin", "queue", "Queue 3 jobs")
    page = reader.page
    page.set_viewport_size(PHONE | {"height": 200})
    page.get_by_role("link", name="west/next").focus()
    page.get_by_text("vit-giant").evaluate("name => { getSelection().selectAllChildren(name); name.scrollIntoView() }")
    top = page.get_by_text("vit-giant").bounding_box()["y"]
    site.east.add("urgent", 32, user="ada", priority=5)
    try:
        reader.sees("Queue 4 jobs")  # with no help: it asks again by itself
        assert page.evaluate("getSelection().toString()") == "vit-giant"
        assert reader.focused() == "west/next"
        assert page.get_by_text("vit-giant").bounding_box()["y"] == pytest.approx(top, abs=1)
    finally:
        site.east.end("urgent", Phase.CANCELLED)
        until(lambda: site.admin.job("east/urgent")["end_time"])


def test_a_hung_service_is_called_so_within_seconds(signed_in, site):
    reader = signed_in("admin", "queue", "Queue")
    with site.manager.locked():
        refresh(reader)
        expect(reader.page.locator("#live")).to_have_text("Not live", timeout=15_000)
        reader.sees("The service is not answering. This is how things stood at", "#problem")
        reader.check_looks("hung")
    expect(reader.page.locator("#live")).to_have_text("Live")
    expect(reader.page.locator("#problem")).to_be_hidden()


def test_the_search_matches_whole_ids_and_ends_with_signing_out(signed_in, site):
    reader = signed_in("admin", "running", "Running 8 jobs")
    reader.page.fill("#search", "east/as")
    reader.sees("No job matches.")
    reader.page.fill("#search", "1")  # job 1, and the name with that number in it; not the job on east-1
    reader.sees("private-finetune")
    assert reader.page.locator("td.first a").all_inner_texts() == [f"west/{HOSTILE}", "1"]
    reader.page.click("#sign-out")
    assert not re.search("finetune|onerror", reader.page.content())
    assert reader.page.evaluate("sessionStorage.length") == 0
    reader.sign_in(site.tokens["grace"])
    reader.sees("GPUs held")
    reader.page.get_by_role("link", name="Running", exact=True).click()
    reader.sees("Running 8 jobs")
    assert reader.page.input_value("#search") == ""


def test_a_log_grows_follows_its_end_unless_scrolled_up_and_downloads_whole(signed_in, site, tmp_path):
    script = "seq 20000; for step in 1 2; do until [ -e go$step ]; do sleep 0.2; done; echo step $step é; done"
    job = site.owner.submit(["sh", "-c", script], gpus=0, cwd=tmp_path)["job"]["id"]
    until(lambda: b"20000" in b"".join(site.owner.logs(job)))
    reader = signed_in("owner", f"jobs/{job}", f"Job {job}")
    log = reader.page.locator("#log")
    reader.sees("bytes are left out here", "#log")
    Path("go1").touch()
    reader.sees("step 1 é", "#log")
    assert log.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 2
    log.evaluate("box => box.scrollTo(0, 100)")
    Path("go2").touch()
    site.owner.wait(job, 60)
    refresh(reader)
    reader.sees("step 2 é", "#log")
    assert log.evaluate("box => box.scrollTop") == 100
    with reader.page.expect_download() as download:
        reader.page.get_by_role("button", name="Download").click()
    assert download.value.path().read_bytes() == b"".join(site.owner.logs(job))


def test_a_large_fleet_has_a_dense_map_and_pages_and_shadow_mode_its_differences(elsewhere, tmp_path):
    big, silent = StandIn("big", [f"n{index}" for index in range(96)], nodes_per_leaf=16), StandIn("far", [])
    silent.trouble = HOSTILE
    for index in range(80):
        big.add(f"held{index}", 8 - index % 3, on=[f"n{index}"], age=HOUR, team=f"team-{index * 7 % 9}")
    for index in range(55):
        big.add(f"job{index}", 256 if index else 8, age=100 - index, user="ada")
    service, manager = serve_stand_ins(tmp_path / "state", [big, silent], shadow=True)
    reader = elsewhere(service)
    with manager.locked() as loop:
        loop.state.records["big/held0"].run.rerouted = "it has lost a link"
    reader.sign_in(Path("state/token").read_text().strip())
    reader.sees("big: jobs that lost links: big/held0")
    for text in ("Shadow mode", f"far does not answer, and gets nothing new: {HOSTILE}", "start on n80", "still waits"):
        reader.sees(text)
    reader.check_looks("large-overview")
    reader.page.locator(".dense i").nth(70).click()
    reader.sees("71 to 96 of 96")
    reader.sees("n70", "tbody tr:first-child")
    reader.go("queue", "Queue 55 jobs")
    assert reader.page.locator("tbody tr").count() == 50
    reader.page.locator("tbody a").last.focus()
    reader.choose("Next")
    reader.sees("51 to 55 of 55")


def test_a_refused_fleet_file_is_shown(elsewhere):
    machine = {"name": "lab", "nodes": [{"count": 1, "gpus": 4}], "backend": {"kind": "local"}}
    reader = elsewhere(gpufleet.serve(saved({"clusters": [machine]}), port=0))
    saved({"clusters": [machine], "teams": [{"name": "vision", "quota": HOSTILE}]})
    reader.sign_in(Path("state/token").read_text().strip())
    reader.sees("0 of 4 GPUs held, and nothing waiting")
    reader.sees("teams[0].quota: cannot be '<img")
