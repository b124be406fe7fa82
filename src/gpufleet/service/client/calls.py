"""The service's API as Python calls. Each returns the JSON that docs/api.md describes."""

import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urlencode

import httpx

from gpufleet.controller.storage.database import FILE, Database
from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output
from gpufleet.formats.quantities import parse_bytes, parse_seconds
from gpufleet.model.errors import InputError, suggest
from gpufleet.service.client.connection import find_endpoint
from gpufleet.service.client.jobfiles import KINDS, fields_of, kind_of
from gpufleet.service.client.polling import Poller
from gpufleet.service.errors import NotRunningError, ServiceError
from gpufleet.service.private import state_folder

Json = dict[str, Any]


class Client:
    """With no arguments it finds the service as the commands do. It holds no connection, and threads may share it."""

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        token_file: PathLike | None = None,
        state: PathLike | None = None,
        ca: PathLike | None = None,
    ) -> None:
        self._endpoint = partial(find_endpoint, server, token, token_file, state, ca)
        self._state = state

    def submit(
        self,
        what: PathLike | Sequence[PathLike],
        *,
        kind: str | None = None,
        gpus: float | None = None,
        gpu_types: Sequence[str] = (),
        cpus: float | None = None,
        memory: int | str | None = None,
        cwd: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        account: str | None = None,
        name: str = "",
        team: str = "",
        profile: str = "",
        max_latency: float | str | None = None,
        min_throughput: float | None = None,
        priority: int | None = None,
        time_limit: float | str | None = None,
        checkpointable: bool | Literal["periodic"] | None = None,
        checkpoint_interval: float | str | None = None,
        max_lost_work: float | str | None = None,
        save_file: PathLike | None = None,
        progress_file: PathLike | None = None,
        required_topology: str | None = None,
        preferred_topology: str | None = None,
        segment: int | None = None,
        segment_topology: str | None = None,
        clusters: Sequence[str] = (),
        key: str = "",
        dry_run: bool = False,
    ) -> Json:
        """`what` is a command's words, a manifest's path, or an sbatch script's path and perhaps its arguments."""
        words = [os.fspath(word) for word in ([what] if isinstance(what, str | os.PathLike) else what)]
        if not words:
            raise InputError("There is nothing to submit. Give a command, a manifest or an sbatch script.")
        if kind not in (None, *KINDS):
            raise InputError(f"--kind cannot be '{kind}'. {suggest(str(kind), KINDS)}")
        kind = kind or kind_of(words, lambda: self._kinds() & {"local", "slurm"} == {"slurm"})
        fields = fields_of(words, kind, None if cwd is None else os.fspath(cwd), env or {}) | {
            "gpus": gpus,
            "gpu_types": _listed(gpu_types) or None,
            "cpus": cpus,
            "memory": _amount("--memory", memory, parse_bytes),
            "account": account,
            "name": name,
            "team": team,
            "profile": profile or None,
            "max_latency": _amount("--max-latency", max_latency, parse_seconds),
            "min_throughput": min_throughput,
            "priority": priority,
            "time_limit": _amount("--time-limit", time_limit, parse_seconds),
            "checkpointable": checkpointable,
            "checkpoint_interval": _amount("--checkpoint-interval", checkpoint_interval, parse_seconds),
            "max_lost_work": _amount("--max-lost-work", max_lost_work, parse_seconds),
            "save_file": save_file and str(Path(cwd or "", save_file).absolute()),
            "progress_file": progress_file and str(Path(cwd or "", progress_file).absolute()),
            "required_topology": required_topology,
            "preferred_topology": preferred_topology,
            "segment": segment,
            "segment_topology": segment_topology,
            "clusters": _listed(clusters),
            "key": key or secrets.token_hex(8),
            "dry_run": dry_run,
        }
        try:
            return self._call("POST", "/jobs", {name: value for name, value in fields.items() if value is not None})
        except ServiceError as error:
            if error.status or dry_run or isinstance(error, NotRunningError):
                raise
            raise ServiceError(
                f"{error} To send the job again with no risk of two, add --key {fields['key']}."
            ) from None

    def job(self, job: str) -> Json:
        return self._call("GET", _at("/jobs", job))

    def jobs(self, *, everyone: bool = False, ended: int = 10, search: str = "") -> list[Json]:
        """The jobs that have not ended, and then the last that have."""
        return list(self._get("/jobs", everyone=everyone, ended=ended, search=search)["jobs"])

    def find_jobs(
        self,
        state: str = "unfinished",
        *,
        everyone: bool = False,
        user: str = "",
        team: str = "",
        cluster: str = "",
        node: str = "",
        search: str = "",
        offset: int = 0,
        limit: int | None = 100,
    ) -> Json:
        """A page of the `jobs` that are unfinished, waiting, running or ended, and the `total` that match."""
        whose = {"everyone": everyone, "user": user, "team": team, "cluster": cluster, "node": node}
        return self._get("/jobs", state=state, search=search, offset=offset, limit=limit, **whose)

    def why(self, job: str) -> Json:
        return self._call("GET", _at("/why", job))

    def cancel(self, job: str) -> Json:
        return self._call("DELETE", _at("/jobs", job))

    def saved(self, job: str = "", *, at: float | None = None) -> Json:
        """Report a periodic job's save, made at this Unix time or just now. Its own token needs no `job`."""
        return self._call("POST", "/saves", {"job": job, "time": time.time() if at is None else at})

    def progress(self, steps: float, job: str = "", *, at: float | None = None) -> Json:
        """Report how many steps a job had done, at this Unix time or just now. Its own token needs no `job`."""
        return self._call("POST", "/progress", {"job": job, "steps": steps, "time": at})

    def save_token(self, job: str) -> str:
        """A token that can do nothing but report this job's saves and progress."""
        return str(self._call("POST", "/saves/tokens", {"job": job})["secret"])

    def wait(self, job: str, timeout: float | None = None) -> Json:
        """The job once it has ended, or `TimeoutError`. It outlasts a restart of the service."""
        poller, found = Poller(), self.job(job)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while found["end_time"] is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Job {job} is still {found['phase']}.")
            poller.pause(left)
            with poller.ignoring_outages():
                found = self.job(job)
        return found

    def logs(self, job: str, *, follow: bool = False) -> Iterator[bytes]:
        """The job's output so far, or with `follow` until it ends."""
        poller = Poller()
        piece, offset, ended = self._log(job, 0)
        while piece or (follow and not ended):
            if piece:
                yield piece
                poller = Poller()
            else:
                poller.pause()
            piece, ended = b"", False
            with poller.ignoring_outages() if follow else nullcontext():
                piece, offset, ended = self._log(job, offset)

    def overview(self) -> Json:
        """Totals, faults and the latest events. Unlike `fleet`, it stays small however large the fleet is."""
        return self._get("/overview")

    def gpu_map(self) -> Json:
        return self._get("/map")

    def nodes(
        self,
        state: str | None = None,
        *,
        cluster: str = "",
        name: str = "",
        search: str = "",
        offset: int = 0,
        limit: int | None = None,
    ) -> Json:
        """`state` is idle, mixed, allocated or closed."""
        return self._get("/nodes", state=state, cluster=cluster, name=name, search=search, offset=offset, limit=limit)

    def teams(self, span: str = "day", *, search: str = "", offset: int = 0, limit: int | None = None) -> Json:
        """Each team now, and over the last hour, day, week or month."""
        return self._get("/teams", span=span, search=search, offset=offset, limit=limit)

    def fleet(self, *, estimates: bool = False) -> Json:
        return self._call("GET", "/fleet?" + urlencode({"estimates": estimates}))

    def drain(self, node: str, *, cluster: str = "", undo: bool = False) -> Json:
        """`node` may be a host list, such as gpu[01-04]."""
        return self._call("POST", "/drain", {"node": node, "cluster": cluster, "undo": undo})

    def release(
        self,
        jobs: Sequence[str] = (),
        *,
        all_jobs: bool = False,
        tokens: Sequence[str] = (),
        renting: bool = False,
        budgets: bool = False,
    ) -> Json:
        """End holds that were placed when the state was restored from a backup."""
        body = {"jobs": _listed(jobs), "all_jobs": all_jobs, "tokens": _listed(tokens), "renting": renting}
        return self._call("POST", "/release", body | {"budgets": budgets})

    def create_token(
        self,
        user: str,
        *,
        admin: bool = False,
        read_only: bool = False,
        teams: Sequence[str] = (),
        max_priority: int = 0,
        expires_in: float | str | None = None,
    ) -> Json:
        rights = {"admin": admin, "read_only": read_only, "teams": _listed(teams), "max_priority": max_priority}
        lifetime = _amount("--expires-in", expires_in, parse_seconds)
        return self._call("POST", "/tokens", rights | {"user": user, "expires_in": lifetime})

    def tokens(self) -> list[Json]:
        return list(self._call("GET", "/tokens")["tokens"])

    def revoke_token(self, token_id: str) -> Json:
        return self._call("DELETE", _at("/tokens", token_id))

    def forget_user(self, user: str) -> list[Json]:
        """End the user's sessions, which are returned, and free the name for whoever signs in under it next."""
        return list(self._call("DELETE", _at("/sign-ins", user))["tokens"])

    def audit(self, limit: int = 100) -> list[Json]:
        return list(self._call("GET", f"/audit?limit={limit}")["entries"])

    def backup(self, out: PathLike) -> None:
        """With no service running, it is taken from the state folder."""
        path = Path(out)
        if Path(f"{path}-wal").exists():  # SQLite keeps the latest changes there, and the file itself looks unchanged
            raise InputError(f"{path}: this database is in use, so it is kept. Choose another --out.")
        with Output(path.parent, [path.name], [state_folder(self._state) / FILE]).writing() as scratch:
            try:
                self._download("/backup", scratch / path.name)
            except NotRunningError:
                with closing(Database(state_folder(self._state), create=False)) as database:
                    database.backup(scratch / path.name)

    def export(self, out: PathLike) -> tuple[Path, Path]:
        """Write the history as a trace, and the fleet to replay it on. It too works with no service running."""
        trace, fleet = Path(out, "trace.csv"), Path(out, "fleet.yaml")
        with Output(out, [trace.name, fleet.name]).writing() as scratch:
            for name in (trace.name, fleet.name):
                (scratch / name).touch(0o600)  # the history names every user's jobs
            try:
                self._download("/history/trace", scratch / trace.name)
                self._download("/history/fleet", scratch / fleet.name)
            except NotRunningError:
                from gpufleet.controller.storage.export import export_history

                with closing(Database(state_folder(self._state), create=False)) as database:
                    export_history(database, scratch / trace.name, scratch / fleet.name)
        return trace, fleet

    def usage(
        self,
        by: str | Sequence[str] = "team",
        *,
        since: str | date | None = None,
        until: str | date | None = None,
        timezone: str = "UTC",
        teams: str | Sequence[str] = (),
        users: str | Sequence[str] = (),
        out: PathLike | None = None,
    ) -> Json:
        """As `gpufleet.usage`, with running jobs up to now. It too works with no service running, without those."""
        from gpufleet.study.usage.files import save_usage, usage_output
        from gpufleet.study.usage.query import query_of
        from gpufleet.study.usage.stored import stored_usage

        query, output = query_of(by, since, until, timezone, teams, users), None if out is None else usage_output(out)
        asked = {"by": ",".join(query.by), "since": since, "until": until, "timezone": timezone}
        given = {name: str(value) for name, value in asked.items() if value is not None}
        try:
            found = self._call(
                "GET", f"/usage?{urlencode(given | {'team': query.teams, 'user': query.users}, doseq=True)}"
            )
        except NotRunningError:
            found = stored_usage(state_folder(self._state), query)
        if output:
            save_usage(found, output)
        return found

    def _log(self, job: str, offset: int) -> tuple[bytes, int, bool]:
        with self._request("GET", f"{_at('/logs', job)}?offset={offset}") as response:
            piece = response.read()
            offset = int(response.headers.get("Gpufleet-Offset") or offset + len(piece))
            return piece, offset, response.headers.get("Gpufleet-Ended") == "true"

    def _kinds(self) -> set[str]:
        return {cluster["kind"] for cluster in self.overview()["clusters"]}

    def _request(self, method: str, path: str, body: object = None) -> AbstractContextManager[httpx.Response]:
        return self._endpoint().request(method, f"/v1{path}", body)

    def _get(self, path: str, **query: object) -> Json:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return self._call("GET", f"{path}?{urlencode(given, errors='replace')}")

    def _call(self, method: str, path: str, body: object = None) -> Json:
        return self._endpoint().call(method, f"/v1{path}", body)

    def _download(self, path: str, out: Path) -> None:
        out.touch(0o600)
        with self._request("GET", path) as response, out.open("wb") as file:
            file.writelines(response.iter_bytes())


def _at(path: str, name: str) -> str:
    return f"{path}/{quote(str(name), safe='', errors='replace')}"


def _listed(words: Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def _amount(option: str, amount: float | str | None, parse: Callable[[str], float]) -> float | None:
    try:
        return parse(amount) if isinstance(amount, str) else amount
    except ValueError as error:
        raise InputError(f"{option} cannot be '{amount}'. {error}") from None
