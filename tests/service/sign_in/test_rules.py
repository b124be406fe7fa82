"""Who a person is, what they may do, and which ID tokens and settings are refused."""

import base64
import json
import pwd
import re
import time
from pathlib import Path

import pytest
import yaml
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, OctKey

from gpufleet import InputError
from gpufleet.backends.errors import ForbiddenError
from gpufleet.service.access.sign_in import users
from gpufleet.service.access.sign_in.flow import Pending
from gpufleet.service.access.sign_in.provider import verified_claims
from gpufleet.service.access.sign_in.settings import SignInSettings, read_sign_in
from gpufleet.service.access.sign_in.users import session_for

from support.manual import text_of
from support.serving import saved

BASE = {"url": "https://fleet.test", "issuer": "https://login.test", "client_id": "fleet", "groups": {"staff": {}}}
GROUPS = {
    "staff": {},
    "vision": {"teams": "vision", "max_priority": 5},
    "speech": {"teams": "speech, audio", "members": ["Grace@example.org"]},
    "admins": {"admin": True},
    "auditors": {"admin": True, "read_only": True},
}


def session_of(claims, **settings):
    person = {"sub": "1", "email": "ada@example.org", "email_verified": True, "groups": ["staff"]}
    return session_for(person | claims, SignInSettings(**BASE | settings))


@pytest.mark.parametrize(
    ("claims", "rights"),
    [
        ({"groups": ["staff", "unknown"]}, (False, False, (), 0)),
        ({"groups": ["speech", "vision"]}, (False, False, ("vision", "speech", "audio"), 5)),
        ({"groups": "admins"}, (True, False, (), 0)),
        ({"groups": ["auditors"]}, (True, True, (), 0)),
        ({"groups": ["auditors", "staff"]}, (False, False, (), 0)),
        ({"groups": ["gpu-robots", "gpu-admins"]}, (False, False, ("admins", "robots"), 0)),
        ({"groups": None, "email": "grace@Example.org"}, (False, False, ("speech", "audio"), 0)),
    ],
)
def test_groups_give_the_rights(claims, rights):
    session = session_of(claims, groups=GROUPS, team_prefix="gpu-")
    assert (session.admin, session.read_only, session.teams, session.max_priority) == rights


@pytest.mark.parametrize("groups", [None, [], ["other"], "staffer", {"staff": False}, [["staff"]], ["gpu-"]])
def test_a_person_in_no_listed_group_is_refused(groups):
    with pytest.raises(ForbiddenError, match="in no group"):
        session_of({"groups": groups}, team_prefix="gpu-")


def test_the_refusal_shows_how_the_provider_writes_the_groups():
    with pytest.raises(ForbiddenError, match="lists you in: /choir, /staff"):
        session_of({"groups": ["/staff", "/choir"]})


@pytest.mark.parametrize(
    ("claims", "settings", "user"),
    [
        ({"preferred_username": "root"}, {}, "ada@example.org"),
        ({"email": "Ada@Example.org"}, {"strip_domain": "example.org"}, "ada"),
        ({"email": "ada@badexample.org"}, {"strip_domain": "example.org"}, "ada@badexample.org"),
        ({}, {"users": {"ADA@example.org": "root"}}, "root"),
        ({"preferred_username": "ada", "email_verified": False}, {"user_claim": "preferred_username"}, "ada"),
    ],
)
def test_the_user_name(claims, settings, user):
    assert session_of(claims, **settings).user == user


@pytest.mark.parametrize(
    ("verified", "why"), [(False, "not verified"), ("false", "not verified"), (None, "user_claim")]
)
def test_an_address_must_be_verified(verified, why):
    with pytest.raises(ForbiddenError, match=why):
        session_of({"email_verified": verified}, users={"ada@example.org": "ada"})


@pytest.mark.parametrize(
    "name", ["root", "owner", "daemon", "slurm", "alias", "0", "boss", "*", "-x", "a b", "a\n", "\u212aim"]
)
def test_no_claim_gives_a_name_with_special_rights(name, monkeypatch):
    accounts = {"daemon": ("daemon", 1), "slurm": ("slurm", 64030), "alias": ("kim", 1001), "kim": ("kim", 1001)}
    monkeypatch.setattr(users, "own_name", lambda: "owner")
    monkeypatch.setattr(
        pwd, "getpwnam", lambda name: pwd.struct_passwd((accounts[name][0], "", accounts[name][1], 0, "", "", ""))
    )
    listed = {"users": {"grace@example.org": "boss"}}
    assert session_of({"email": "kim@example.org"}, strip_domain="example.org", **listed).user == "kim"
    for settings in ({"user_claim": "nickname"}, {"strip_domain": "example.org"}):
        with pytest.raises(ForbiddenError, match="cannot have the user name"):
            session_of({"nickname": name, "email": f"{name}@example.org"}, **settings, **listed)


KEY, SHARED = ECKey.generate_key(parameters={"kid": "1"}), OctKey.generate_key(parameters={"kid": "shared"})


def id_token(key=KEY, algorithm="ES256", age=0, **claims):
    issued = int(time.time()) - age
    valid = {"iss": BASE["issuer"], "aud": "fleet", "sub": "1", "nonce": "n", "iat": issued, "exp": issued + 60}
    given = {name: value for name, value in (valid | claims).items() if value is not None}
    return jwt.encode({"alg": algorithm, "kid": key.kid}, given, key)


def verify(token):
    keys = KeySet([KEY]).as_dict()["keys"] + [SHARED.as_dict()]
    return verified_claims(token, {"keys": keys}, SignInSettings(**BASE), "n")


def test_an_id_token_is_taken_with_clocks_a_little_apart():
    for claims in ({}, {"age": -100}, {"age": 100}, {"aud": ["other", "fleet"], "azp": "fleet"}):
        assert verify(id_token(**claims))["sub"] == "1"
    for age in (-300, 300):
        with pytest.raises(InputError, match="clock"):
            verify(id_token(age=age))


def test_an_id_token_for_anything_else_is_refused():
    unsigned = base64.urlsafe_b64encode(json.dumps({"alg": "none", "kid": "1"}).encode()).decode().rstrip("=")
    for token in (
        *(id_token(**{claim: "other"}) for claim in ("iss", "aud", "azp", "nonce")),
        *(id_token(**{claim: None}) for claim in ("iss", "aud", "sub", "nonce", "exp")),
        id_token(sub=""),
        id_token(ECKey.generate_key(parameters={"kid": "1"})),
        id_token(SHARED, "HS256"),
        f"{unsigned}.{id_token().split('.')[1]}.",
        "None",
    ):
        with pytest.raises(InputError, match="not valid"):
            verify(token)


@pytest.mark.parametrize(
    ("asked", "page"),
    [
        ("https://fleet.test/?a=1#/jobs/7", "/?a=1#/jobs/7"),
        ("https://other.test/x", "/x"),
        ("////other.test", "/other.test"),
        ("/\\other.test", "/other.test"),
        ("@other.test", "/@other.test"),
        ("javascript:alert(1)", "/alert(1)"),
        ("http://[", ""),
        ("/" + "é" * 1000, ""),
    ],
)
def test_a_sign_in_returns_only_to_a_page_of_the_service(asked, page):
    assert Pending.begin(asked, "").page == page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": None}, "nobody could sign in"),
        ({"groups": {"staff": None, "admins": {"admin": True}}}, "groups.staff: say what its members may do"),
        ({"groups": {"staff": {"team": "a"}}}, "groups.staff.team: unknown key.*teams"),
        ({"issuer": "http://login.test"}, "issuer: .*https://"),
        ({"client_secret": "hunter2"}, "client_secret: .*client_secret_file"),
        ({"client_secret_file": "absent"}, "absent"),
        ({"client_secret_file": "open"}, "chmod 600"),
        ({"ca_file": "open"}, "cannot read a certificate"),
        ({"session": "1000d"}, "session: .*30 days"),
        ({"session": 12}, "session: .*12h"),
        ({"url": "https://fleet.test/sign-in/callback"}, "url: .*Leave out /sign-in/callback"),
        ({"issuer": "https://login.test/.well-known/openid-configuration"}, "issuer: .*Leave out /.well-known"),
    ],
)
def test_wrong_settings_are_refused_with_their_remedy(change, message):
    Path("open").write_text("hunter2")
    Path("open").chmod(0o644)
    with pytest.raises(InputError, match=message) as refusal:
        read_sign_in(Path(saved(BASE | change, "sign-in.yaml")))
    assert "hunter2" not in str(refusal.value)


def test_the_docs_example_is_read_and_their_table_has_every_key():
    page = text_of("sign-in.md")
    Path("client-secret").touch(0o600)
    Path("client-secret").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    example = yaml.safe_load(re.search(r'(?s)title="sign-in.yaml"\n(.*?)```', page)[1])
    assert read_sign_in(Path(saved(example))).client_secret() == "secret"
    assert [key for key in SignInSettings.model_fields if f"`{key}`" not in page] == ["version"]
