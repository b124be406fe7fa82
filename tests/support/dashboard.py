"""A small fleet with something on every page of the dashboard, and a reader of it in a browser."""

import math
import os
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

from playwright.sync_api import expect

from gpufleet import Client
from gpufleet.backends.base import Phase
from gpufleet.backends.local.account import own_name
from gpufleet.controller.storage.team_samples import add_sample
from gpufleet.controller.views import TeamView
from gpufleet.model.budget import Budget
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.fleet import Queue
from gpufleet.model.units import DAY, GPU, HOUR

from support.axe import serious_findings
from support.serving import until
from support.stand_in import StandIn, serve_stand_ins

HOSTILE = "<img src=x onerror=alert(1)>"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 700}
_BUDGET = Budget(gpu_hours=1000, money=2000, stop_any_job=True)
_TEAMS = (Queue("vision", 24 * GPU, budget=_BUDGET), Queue("speech", 16 * GPU, 24 * GPU), Queue("robotics", 8 * GPU))
_TRAINING = rf"printf '\033[32mepoch 1\033[0m loss 2.31\n10%%\r100%%\n{HOSTILE}\n'; exec sleep 3600"


@contextmanager
def small_site(folder):
    """The `owner` has this process's account, since only that one can run commands without root."""
    east = StandIn("east", [f"east-{index}" for index in range(5)], nodes_per_leaf=3, clouds=["sky"])
    west = StandIn("west", ["west-0", HOSTILE], "A100")
    east.add("pretrain", 16, on=["east-0", "east-1"], age=9 * HOUR, user="ada", team="vision", name="vit-huge")
    east.add("asr", 8, on=["east-2"], age=3 * HOUR, user="grace", team="speech", name="conformer")
    east.add("grasp", 6, on=["east-3"], age=HOUR, user="alan", team="robotics", name="grasp-sweep")
    east.add("notebook", 0.5, on=["east-3"], age=HOUR, user="grace", team="speech", name="notebook")
    east.add("theirs", 7, on=["east-4"], age=DAY, managed=False, user="ops")
    west.add(HOSTILE, 5, on=[HOSTILE], age=600, user=HOSTILE, team=HOSTILE, name=HOSTILE)
    west.add("crashed", 4, on=["west-0"], age=2 * HOUR, user=HOSTILE, team=HOSTILE, name=HOSTILE)
    west.add("done", 4, on=["west-0"], age=5 * HOUR, user="ada", team="vision", name="eval")
    east.add("big", 32, age=2 * HOUR, user="ada", team="vision", name="vit-giant")
    west.add("next", 16, age=900, user=HOSTILE, team=HOSTILE, name=HOSTILE)
    east.add("burst", 8, rents=True, user="alan", team="robotics", name="sim-to-real")
    fleet = {"queues": _TEAMS, "clouds": (Cloud("sky", 2.5),), "spending_cap": SpendingCap(500, 30 * DAY)}
    service, manager = serve_stand_ins(folder, [east, west], "no-wait", local_gpus=4, **fleet)
    with service:
        admin = Client(state=folder)
        site = SimpleNamespace(address=service.address, folder=folder, manager=manager, admin=admin, east=east)
        site.tokens = {
            "admin": (folder / "token").read_text().strip(),
            "owner": admin.create_token(own_name(), teams=["robotics"])["secret"],
            "grace": admin.create_token("grace")["secret"],
            "viewer": admin.create_token("viewer", admin=True, read_only=True)["secret"],
        }
        site.owner = Client(service.address, site.tokens["owner"])
        try:
            site.running = site.owner.submit(["sh", "-c", _TRAINING], gpus=3, name="private-finetune", cwd=folder)[
                "job"
            ]["id"]
            site.waiting = site.owner.submit(["true"], gpus=4, name=HOSTILE, priority=-1, cwd=folder)["job"]["id"]
            west.end("crashed", Phase.FAILED, f"exit code 1: {HOSTILE}")
            west.end("done")
            admin.drain("west-0")
            _add_past_samples(manager.database)
            until(lambda: admin.find_jobs("ended", everyone=True)["total"] == 2 and any(admin.logs(site.running)))
            yield site
        finally:
            for job in reversed(admin.find_jobs(everyone=True)["jobs"]):
                if job["submitted"]:
                    admin.wait(admin.cancel(job["id"])["id"], 60)


def _add_past_samples(database):
    with database.transaction():
        for period in range(90, 0, -1):
            waves = {team: 1 + math.sin(period / 9 + 2 * index) for index, team in enumerate(_TEAMS)}
            teams = [
                TeamView(
                    team.name,
                    team.quota / GPU,
                    None,
                    round(0.7 * wave * team.quota / GPU),
                    max(0, round(60 * wave - 80)),
                )
                for team, wave in waves.items()
            ]
            add_sample(database, time.time() - 900 * period, teams)


def job_path(job):
    return f"jobs/{quote(job, safe='')}"


class Reader:
    """One tab. A script's error, a dialog, or a request to anywhere else becomes one of its `problems`."""

    def __init__(self, browser, address):
        self.address, self.problems = address, []
        self.page = page = browser.new_page(viewport=DESKTOP)
        page.set_default_timeout(60_000)
        for event in ("pageerror", "dialog"):
            page.on(event, self.problems.append)
        page.on("request", lambda sent: sent.url.startswith((address, "data:")) or self.problems.append(sent))
        page.on("console", self._note)

    def _note(self, said):
        if said.type == "error" and "Failed to load resource" not in said.text:  # the API's refusals are shown
            self.problems.append(said.text)

    def sign_in(self, token):
        expect(self.page.locator("#token")).to_be_focused()
        self.page.keyboard.insert_text(token)
        self.page.keyboard.press("Enter")

    def go(self, path, heading):
        self.page.goto(f"{self.address}/#/{path}")
        self.sees(heading, "#page h1")

    def sees(self, text, where="#page"):
        expect(self.page.locator(where)).to_contain_text(text)

    def tab_to(self, name):
        """With the Tab key alone, to the control of this name."""
        for _ in range(60):
            self.page.keyboard.press("Tab")
            if self.focused() == name:
                return
        raise AssertionError(f"the keyboard does not reach {name}")

    def choose(self, name):
        self.tab_to(name)
        self.page.keyboard.press("Enter")

    def focused(self):
        return self.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")

    def check_looks(self, name):
        """At both widths and in both themes. GPUFLEET_SCREENSHOTS names a folder for a picture of each."""
        for device, size in {"phone": PHONE, "desktop": DESKTOP}.items():
            self.page.set_viewport_size(size)
            assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"too wide: {device}"
            for theme, only in {"dark": ["color-contrast", "link-in-text-block"], "light": None}.items():
                self.page.emulate_media(color_scheme=theme)
                if folder := os.environ.get("GPUFLEET_SCREENSHOTS"):
                    self.page.screenshot(path=Path(folder, f"{name}-{device}-{theme}.png"), full_page=True)
                assert serious_findings(self.page, only) == [], f"{device}, {theme}"
