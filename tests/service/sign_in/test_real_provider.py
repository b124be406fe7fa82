"""Sign-in with a certified provider, and its pages in Chromium. Provider and service are different sites, with TLS."""

import html
import json
import logging
import re
import shutil
import socket
import ssl
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import httpx
import pytest
import trustme
from playwright.sync_api import expect, sync_playwright

import gpufleet
from gpufleet import Client, ServiceError

from support.axe import serious_findings
from support.build import command
from support.manual import ROOT
from support.needs import missing
from support.serving import free_port, saved, until

pytestmark = pytest.mark.live

SECRET = "s3cret+with:signs/%"
HOSTILE = "<img src=x onerror=alert(1)>"
ACCOUNTS = {
    name: {"email": email, "email_verified": name != "unverified", "groups": groups, "preferred_username": "root"}
    for name, email, groups in [
        ("ada", "ada@example.org", ["vision", "choir"]),
        ("grace", "grace@example.org", ["gpu-admins"]),
        ("finance", "finance@example.org", ["finance"]),
        ("outsider", HOSTILE, ["choir"]),
        ("unverified", "grace@example.org", ["vision"]),
        ("namesake", "finance@example.org", ["vision"]),
        ("root", "root@example.org", ["vision"]),
    ]
}
GROUPS = {"gpu-admins": {"admin": True}, "vision": {"teams": ["vision"]}, "finance": {"read_only": True}}


class Site:
    def __init__(self, folder):
        self.folder, self.port, self.provider_port = folder, free_port(), free_port()
        self.url, self.issuer = f"https://localhost:{self.port}", f"https://127.0.0.1:{self.provider_port}"
        self.ca, self.pem, authority = folder / "ca.pem", folder / "both.pem", trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("localhost", "127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.pem)
        (folder / "secret").touch(0o600)
        (folder / "secret").write_text(f"{SECRET}\n")
        self.owner, self._trust = Client(state=folder / "state"), ssl.create_default_context(cafile=self.ca)

    def start_provider(self, claims_in_id_token=False):
        client = {"client_id": "gpufleet", "client_secret": SECRET, "redirect_uris": [f"{self.url}/sign-in/callback"]}
        settings = {"port": self.provider_port, "pem": str(self.pem), "client": client, "accounts": ACCOUNTS}
        (file := self.folder / "provider.json").write_text(
            json.dumps(settings | {"claimsInIdToken": claims_in_id_token})
        )
        words = ["node", ROOT / "tests/support/oidc_provider.mjs", ROOT / ".servers/oidc", file]
        self._provider = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
        assert "listening\n" in iter(self._provider.stdout.readline, "")

    def stop_provider(self):
        self._provider.kill()
        self._provider.communicate()

    def serve(self):
        settings = {"name": "Example SSO", "url": self.url, "issuer": self.issuer, "client_id": "gpufleet"}
        settings |= {"client_secret_file": "secret", "ca_file": "ca.pem", "scopes": ["email", "profile", "groups"]}
        file = saved(settings | {"groups": GROUPS, "strip_domain": "example.org"}, self.folder / "sign-in.yaml")
        tls = {"tls_cert": self.pem, "tls_key": self.pem}
        return gpufleet.serve(gpus=2, port=self.port, state=self.folder / "state", sign_in=file, **tls)

    def call(self, method, path, token="", **request):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.request(method, self.url + path, headers=headers, verify=self._trust, trust_env=False, **request)

    def sign_in(self, account, address=None):
        """The last page of a sign-in by a client that keeps cookies and follows redirects, as a new browser would."""
        with httpx.Client(verify=self._trust, trust_env=False, follow_redirects=True, timeout=60) as client:
            form = client.get(address or f"{self.url}/sign-in/start")
            return client.get(form.url, params={"account": account})

    def session_of(self, account):
        return re.search(r'data-secret="(.*?)"', self.sign_in(account).text)[1]

    def audited(self, action):
        return [entry for entry in self.owner.audit() if entry["action"] == action]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not shutil.which("node") or not (ROOT / ".servers/oidc").exists():
        missing("no oidc-provider in .servers; `make test-live` installs it")
    site = Site(tmp_path_factory.mktemp("sign-in"))
    with site.serve():  # while the provider is down
        site.start_provider()
        yield site
        site.stop_provider()


@pytest.fixture(scope="module")
def page(chromium):
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=quiet)) as browser,
    ):
        yield browser.new_page(ignore_https_errors=True)


def choose(page, account):
    page.fill("#account", account)
    page.press("#account", "Enter")


def test_the_dashboard_signs_in_returns_to_the_page_that_was_asked_for_and_signs_out(site, page):
    page.context.clear_cookies()  # or the provider would remember the last account
    page.goto(asked_for := f"{site.url}/#/queue?search=sweep")
    button = page.get_by_role("link", name="Sign in with Example SSO")
    expect(button).to_be_focused(timeout=30_000)
    page.keyboard.press("Enter")
    choose(page, "ada")
    expect(page.locator("#search")).to_have_value("sweep", timeout=30_000)
    assert (page.url, page.inner_text("#user")) == (asked_for, "ada")
    assert not page.context.cookies(site.url)

    secret = page.evaluate("sessionStorage.token")
    page.click("#sign-out")
    until(lambda: site.call("GET", "/v1/me", secret).status_code == 401)
    assert site.audited("sign-out")[-1]["user"] == "ada"

    button.click()  # the provider remembers her
    expect(page.locator("#user")).to_contain_text("ada", timeout=30_000)
    site.owner.forget_user("ada")
    expect(page.get_by_text("Your session has ended")).to_be_visible(timeout=30_000)
    expect(button).to_be_visible()


def test_a_refusal_and_a_code_can_be_read_and_show_text_as_text(site, page):
    page.emulate_media(color_scheme="dark")
    for account, query, shown in [("outsider", "", HOSTILE), ("ada", f"?challenge={'a' * 43}", "act as ada")]:
        page.context.clear_cookies()
        page.goto(f"{site.url}/sign-in/start{query}")
        choose(page, account)
        expect(page.locator("main")).to_contain_text(shown, timeout=30_000)
        assert page.locator("img, script").count() == 0
        assert serious_findings(page) == []


def test_groups_become_rights_and_a_session_can_be_ended(site, caplog):
    caplog.set_level(logging.DEBUG)
    ada, grace, finance = (site.session_of(account) for account in ("ada", "grace", "finance"))
    rights = [site.call("GET", "/v1/me", token).json() for token in (ada, grace, finance)]
    assert [(me["user"], me["admin"], me["read_only"], me["teams"]) for me in rights] == [
        ("ada", False, False, ["vision"]),
        ("grace", True, False, []),
        ("finance", False, True, []),
    ]
    assert rights[0]["expires"] - rights[0]["created"] == pytest.approx(12 * 3600, abs=60)
    assert [site.call("GET", "/v1/audit", token).status_code for token in (ada, grace)] == [403, 200]
    assert site.audited("sign-in")[-1]["details"]["subject"] == "finance"

    assert site.call("POST", "/v1/sign-out", finance).json() == {"ended": True}
    (listed,) = (each for each in site.owner.tokens() if each["id"] == rights[0]["id"])
    assert listed["subject"] == "ada"
    site.owner.revoke_token(listed["id"])
    site.owner.forget_user("grace")
    for token in (ada, grace, finance):
        assert "session has ended" in site.call("GET", "/v1/me", token).json()["error"]
    owners = (site.folder / "state/token").read_text().strip()
    assert site.call("POST", "/v1/sign-out", owners).json() == {"ended": False}

    written = "".join(str(vars(record)) for record in caplog.records)
    written += (site.folder / "state/gpufleet.db").read_text("latin-1")
    assert [secret for secret in (ada, grace, finance, "s3cret", "eyJ") if secret in written] == []


@pytest.mark.parametrize(
    ("account", "why"),
    [
        ("outsider", f"{HOSTILE} is in no group"),
        ("unverified", "has not verified"),
        ("namesake", "Another account"),
        ("root", "cannot have the user name 'root'"),
        ("unknown", "access_denied: no such account"),
    ],
)
def test_those_who_may_not_sign_in_are_told_why(site, account, why):
    site.session_of("finance")
    refusal = site.sign_in(account)
    assert refusal.status_code == 403
    assert why in html.unescape(refusal.text)
    assert why in site.audited("sign-in-refused")[-1]["details"]["why"]


def test_the_providers_answer_works_once_and_only_for_the_attempt_that_asked(site):
    def begin():
        """An attempt's cookie, and the query with which the provider sends the browser back."""
        started = site.call("GET", "/sign-in/start")
        assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(started.headers["set-cookie"].split("; "))
        refusal = site.sign_in("ada", started.headers["location"])
        assert "another browser" in refusal.text
        return dict(started.cookies), dict(refusal.url.params)

    def finish(cookies, query):
        return site.call("GET", f"/sign-in/callback?{urlencode(query)}", cookies=cookies)

    (cookie, answer), (_, other) = begin(), begin()
    assert finish(cookie, answer | {"state": answer["state"][:-4]}).status_code == 400
    assert "invalid_grant" in finish(cookie, answer | {"code": other["code"]}).text
    assert "gpufleet_session_" in finish(cookie, answer).text
    assert "invalid_grant: grant request is invalid" in finish(cookie, answer).text


def test_login_and_logout_at_the_command_line(site, monkeypatch, capsys):
    def code_at(address):
        return re.search(r'id="code">(\w+)', site.sign_in("ada", address).text)[1]

    monkeypatch.setenv("XDG_CONFIG_HOME", str(Path.cwd()))
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd()))
    monkeypatch.delenv("GPUFLEET_STATE")
    words = [sys.executable, "-m", "gpufleet", "login", "--json", "--server", site.url, "--ca", site.ca]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, **pipes) as login:
        code = code_at(next(line.strip() for line in login.stderr if site.url in line))
        with pytest.raises(ServiceError, match="wrong, used or expired"):
            gpufleet.login(site.url, ca=site.ca, ask=lambda address: code)  # another run of the command
        assert json.loads(login.communicate(f" {code}\n")[0])["user"] == "ada"
    file = Path("gpufleet/login.json")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    secret = json.loads(file.read_text())["token"]
    assert command(capsys, "status").code == 0
    assert "not for the team 'speech'" in command(capsys, "submit --team speech true").err

    assert gpufleet.login(ask=code_at)["server"] == site.url
    first, secret = secret, json.loads(file.read_text())["token"]
    assert [site.call("GET", "/v1/me", token).status_code for token in (first, secret)] == [401, 200]

    assert "signed out" in command(capsys, "logout").out
    assert not file.exists()
    assert site.call("GET", "/v1/me", secret).status_code == 401


def test_while_the_provider_is_down_sessions_work_and_then_its_new_key_is_taken(site):
    before = site.session_of("ada")
    site.stop_provider()
    try:
        refusal = site.call("GET", "/sign-in/start")
        assert (refusal.status_code, "cannot be reached" in refusal.text) == (502, True)
        with socket.create_server(("127.0.0.1", site.provider_port)):  # now it hangs
            with pytest.raises(httpx.ReadTimeout):
                site.call("GET", "/sign-in/start", timeout=httpx.Timeout(30, read=0.3))
            assert site.call("GET", "/v1/fleet", before).is_success
            assert site.owner.fleet()
    finally:
        site.start_provider(claims_in_id_token=True)
    assert site.call("GET", "/v1/me", site.session_of("ada")).json()["teams"] == ["vision"]
