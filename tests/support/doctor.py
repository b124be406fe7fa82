"""Reading and following what `doctor` finds."""

import os
import pwd
import subprocess
from contextlib import contextmanager

import gpufleet

from support.serving import saved


def diagnose(backend, fleet=(), timeout=60, **options):
    path = saved({"clusters": [{"name": "c", "backend": backend}], **dict(fleet)})
    return gpufleet.doctor(path, timeout=timeout, **options)


def problems(diagnosis):
    """How much disk is free is not up to a test."""
    return [each for each in diagnosis.findings if each.status != "ok" and "GiB are free" not in each.text]


def assert_finds(diagnosis, *expected):
    """Each is a status and words of the text, in order. Returns the findings."""
    found = problems(diagnosis)
    assert len(found) == len(expected), found
    for finding, (status, words) in zip(found, expected, strict=True):
        assert finding.status == status, finding
        assert words in finding.text
        assert finding.remedy
    assert diagnosis.ok == all(status != "failed" for status, _ in expected)
    return found


def follow_remedies(findings, **env):
    script = "\n".join(command for finding in findings for command in finding.commands)
    done = subprocess.run(["sh", "-ec", script], env=os.environ | env, capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr


@contextmanager
def as_user(name):
    """For root. Whatever the block needs must have been imported."""
    os.seteuid(pwd.getpwnam(name).pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
