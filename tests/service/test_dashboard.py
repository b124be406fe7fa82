"""The dashboard, in a real browser."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

import gpufleet

from support.serving import WAIT, saved

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")

HOSTILE = "<img src=x onerror=alert(1)>"


def test_it_asks_for_a_token_shows_the_fleet_as_text_and_follows_it(visit):
    machine = {"name": "lab", "nodes": [{"count": 1, "gpus": 4}], "backend": {"kind": "local"}}
    with gpufleet.serve(saved({"clusters": [machine], "teams": [{"name": "vision", "quota": 2}]}), port=0) as service:
        client = gpufleet.Client()
        first = client.submit(["sh", "-c", WAIT], gpus=3, team="vision", time_limit="1h")["job"]["id"]
        client.submit(["sh", "-c", WAIT], gpus=2, name=HOSTILE, team=HOSTILE)
        page = visit(service.address)

        def sign_in(token):
            page.fill("#token", token)
            page.click("#sign-in button")

        sign_in("gpufleet_wrong")
        expect(page.locator("#problem")).to_contain_text("unknown")
        expect(page.locator("main")).to_be_hidden()
        sign_in(Path("state/token").read_text().strip())
        expect(page.locator("#headline")).to_have_text("3 of 4 GPUs held, and 1 job waiting for 2", timeout=30_000)
        for words in (HOSTILE, "too few GPUs are free: it needs 2, and 1 are", "in "):
            expect(page.locator("#queue")).to_contain_text(words)
        expect(page.locator("#teams")).to_contain_text("vision")
        expect(page.locator("#decisions")).to_contain_text("starts on lab-0")
        assert page.locator("img").count() == 0

        client.cancel(first)
        expect(page.locator("#headline")).to_have_text("2 of 4 GPUs held, and nothing waiting", timeout=30_000)
        saved({"clusters": [machine], "teams": [{"name": "vision", "quota": HOSTILE}]})
        expect(page.locator("#warnings")).to_contain_text("teams[0].quota: cannot be '<img", timeout=30_000)
        assert page.locator("img").count() == 0
        page.click("#sign-out")
        assert HOSTILE not in page.inner_text("body")
