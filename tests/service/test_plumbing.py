"""The log's format, and the atomic writer."""

import json
import os
import subprocess
import sys
from pathlib import Path

from gpufleet.formats import atomic

HOSTILE = "one\ntwo\x1b[2J"
SCRIPT = f"""
import logging, sys
from gpufleet.service import logs
logs.configure(sys.argv[1] == "json", False)
log = logging.getLogger("gpufleet.live")
log.info("job %s", {HOSTILE!r}, extra={{"job": {HOSTILE!r}}})
log.error("failed", exc_info=ValueError({HOSTILE!r}))
"""


def logged(form):
    return subprocess.run([sys.executable, "-c", SCRIPT, form], capture_output=True, text=True, check=True).stderr


def test_the_json_log_has_one_object_for_each_entry():
    first, second = map(json.loads, logged("json").splitlines())
    assert first.pop("time").startswith("20")
    assert first == {"level": "info", "logger": "gpufleet.live", "message": f"job {HOSTILE}", "job": HOSTILE}
    assert second["exception"] == f"ValueError: {HOSTILE}"


def test_users_text_neither_starts_a_line_of_the_text_log_nor_steers_a_terminal():
    text = logged("text")
    assert text.count(r"one\ntwo") == 3
    assert "\x1b" not in text
    assert "\ntwo" not in text


def test_a_private_file_and_its_folder_are_flushed_and_a_leftover_does_not_loosen_it(monkeypatch):
    flushed, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino) or fsync(descriptor)
    )
    Path("token.partial").write_text("left by a crash")
    Path("token.partial").chmod(0o666)
    atomic.write_private(path := Path("token"), b"secret")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"secret", 0o600)
    assert flushed[0] == path.stat().st_ino
    assert Path().stat().st_ino in flushed[1:]
