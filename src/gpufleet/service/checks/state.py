"""Checks of the state folder. The database is opened only to read, so a service may be using it."""

import json
import os
import shlex
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from gpufleet.backends.errors import DiskFullError
from gpufleet.backends.local.account import own_name
from gpufleet.controller.clusters.pool import cluster_folder
from gpufleet.controller.fleet_check import StoredState, check_fleet
from gpufleet.controller.storage import job_store
from gpufleet.controller.storage.database import FILE, check_version, is_new
from gpufleet.controller.storage.disk import check_room
from gpufleet.controller.storage.encoding import load_record
from gpufleet.model.errors import InputError
from gpufleet.model.units import GIB
from gpufleet.service.checks.findings import Finding, failure, passed, refusal, warning
from gpufleet.service.checks.site import Site
from gpufleet.service.private import check_private_folder


def check_state(site: Site, folder: Path) -> Iterator[Finding]:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        yield failure("rights", f"{nearest} is not a folder.", "Choose another --state.")
        return
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):
        command = shlex.join(["install", "-d", "-m", "700", "-o", own_name(), str(folder)])
        yield failure(
            "rights", f"{own_name()} cannot write to {nearest}.", "Choose another --state, or as root run:", command
        )
        return
    yield _check_folder(site, folder)
    yield _check_disk(nearest, folder / FILE)
    stored = StoredState(folder, [], {})
    try:
        if (folder / FILE).exists():
            version, stored = _read(folder, site.timeout)
            older = f" `serve` will copy it, and migrate it to {job_store.VERSION}." * (0 < version < job_store.VERSION)
            yield passed("versions", f"The database's schema is version {version}.{older}")
    except InputError as error:
        yield refusal("versions", error)
    except sqlite3.Error as error:
        remedy = (
            "If a service was killed, start it again, which repairs that. If the file is damaged, restore a backup."
        )
        yield failure("disk", f"{folder / FILE} cannot be read: {error}.", remedy)
    try:
        check_fleet(StoredState(folder, [], {}) if site.shadow else stored, site.fleet)
    except InputError as error:
        yield refusal("settings", error)


def _check_folder(site: Site, folder: Path) -> Finding:
    if not folder.exists():
        return passed("rights", f"{folder} can be made.")
    try:
        check_private_folder(folder, (cluster_folder(folder, name) for name in site.fleet.backends))
    except InputError as error:
        return refusal("rights", error)
    files = (path for path in folder.glob("*.db") if not os.access(path, os.R_OK | os.W_OK, effective_ids=True))
    if path := next(files, None):
        command = shlex.join(["chown", own_name(), str(path)])
        return failure("rights", f"{own_name()} cannot write to {path}.", "As root, run:", command)
    return passed("rights", f"{folder} can be used.")


def _check_disk(folder: Path, database: Path) -> Finding:
    try:
        check_room(folder)
    except DiskFullError as error:
        return refusal("disk", error)
    free, wanted = shutil.disk_usage(folder).free, GIB + 2 * (database.stat().st_size if database.exists() else 0)
    text = f"{free / GIB:,.2f} GiB are free."
    if free < wanted:
        return warning(
            "disk", text, f"Have {wanted / GIB:,.1f} GiB free, for history, logs and copies of the database."
        )
    return passed("disk", text)


def _read(folder: Path, timeout: float) -> tuple[int, StoredState]:
    """Each query is short, since a service cannot commit during one."""
    path = folder / FILE
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout, uri=True)) as db:
        versions = {} if is_new(db) else dict(db.execute("SELECT part, version FROM schema"))
        check_version(path, version := versions.get(job_store.PART, 0), job_store.VERSION)
        if not version:
            return 0, StoredState(folder, [], {})
        records = db.execute("SELECT record FROM jobs").fetchall()
        rows = db.execute("SELECT key, value FROM meta WHERE key IN ('backends', 'drained')").fetchall()
    jobs, meta = [load_record(text, {}) for (text,) in records], {key: json.loads(value) for key, value in rows}
    return version, StoredState(folder, jobs, meta.get("backends", {}), meta.get("drained", []))
