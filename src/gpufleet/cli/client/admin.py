"""An administrator's commands: drain, token, audit, backup, release and export."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from gpufleet.cli import options as o
from gpufleet.cli.client import options as c

if TYPE_CHECKING:
    from gpufleet.service.client import Client

token = Typer(name="token", help="Create, list and revoke the service's tokens.", no_args_is_help=True)


@c.calling
def drain(
    client: "Client",
    node: Annotated[str, Argument(metavar="NODE", help="A node, or a host list such as gpu[01-04].")],
    cluster: Annotated[str, Option(metavar="NAME", help="Its cluster, if two have that name.")] = "",
    undo: Annotated[bool, Option("--undo", help="Open it again.")] = False,
    json: o.Json = False,
) -> None:
    """Empty live nodes for maintenance."""
    from gpufleet.cli.client.wording import some_of
    from gpufleet.cli.terminal import print_json, say

    found = client.drain(node, cluster=cluster, undo=undo)
    if json:
        print_json(found)
        return
    for each in found["nodes"]:
        left = f"Still on it: {some_of(each['jobs'])}." if each["jobs"] else "No job holds its GPUs."
        say(f"{each['node']} is no longer drained." if undo else f"{each['node']} takes no new jobs. {left}")


@token.command("create")
@c.calling
def create_token(
    client: "Client",
    user: Annotated[str, Argument(metavar="USER", help="Its holder, and the Unix account that their jobs run as.")],
    admin: Annotated[bool, Option("--admin", help="May do anything.")] = False,
    read_only: Annotated[bool, Option("--read-only", help="May only look, as Prometheus does.")] = False,
    team: Annotated[list[str] | None, Option(metavar="NAME", help="A team that it may use.  [default: none]")] = None,
    max_priority: Annotated[int, Option(metavar="N", help="The highest --priority that it may give.")] = 0,
    expires_in: Annotated[str | None, Option(metavar="TIME", help="Such as 90d.  [default: never]")] = None,
    json: o.Json = False,
) -> None:
    """Print a new token, which cannot be shown again."""
    from gpufleet.cli.terminal import print_json, say

    issued = client.create_token(
        user, admin=admin, read_only=read_only, teams=team or (), max_priority=max_priority, expires_in=expires_in
    )
    print_json(issued) if json else say(issued["secret"])


@token.command("list")
@c.calling
def list_tokens(
    client: "Client",
    json: o.Json = False,
) -> None:
    """List the tokens and sessions, without their secrets."""
    from gpufleet.cli.terminal import print_json, print_table

    tokens = client.tokens()
    header = ["Id", "User", "Role", "Teams", "Created", "Ends"]
    print_json({"tokens": tokens}) if json else print_table(header, map(_token_row, tokens), len(header))


def _token_row(token: dict[str, Any]) -> list[str]:
    from gpufleet.cli.client.wording import clock

    role = ("administrator" if token["admin"] else "user") + ", read only" * token["read_only"]
    role += ", signed in" * ("subject" in token)
    role = f"saves of job {token['job']}" if token.get("job") else role
    ends = clock(token["expires"]) if token["expires"] else "never"
    ends = "revoked" if token["revoked"] else "held" if token["held"] else ends
    teams = "any" if token["admin"] else ", ".join(token["teams"]) or "none"
    return [token["id"], token["user"], role, teams, clock(token["created"]), ends]


@token.command("revoke")
@c.calling
def revoke_token(
    client: "Client",
    token_id: Annotated[str, Argument(metavar="ID", help="As `token list` shows it.")],
    json: o.Json = False,
) -> None:
    """Make a token useless at once. Its holder's jobs go on."""
    from gpufleet.cli.terminal import print_json, say

    revoked = client.revoke_token(token_id)
    print_json(revoked) if json else say(f"The token {revoked['id']} of {revoked['user']} is revoked.")


@token.command("forget")
@c.calling
def forget_user(
    client: "Client",
    user: Annotated[str, Argument(metavar="USER", help="A user who has signed in.")],
    json: o.Json = False,
) -> None:
    """End a user's sessions, and free the name for the next person to sign in under it."""
    from gpufleet.cli.terminal import print_json, say

    ended = client.forget_user(user)
    print_json({"tokens": ended}) if json else say(f"{user} is signed out everywhere, and the name is free.")


@c.calling
def audit(
    client: "Client",
    last: Annotated[int, Option(metavar="N", help="How many entries.")] = 50,
    json: o.Json = False,
) -> None:
    """Show who did what to the service."""
    from gpufleet.cli.terminal import print_json, print_table

    entries = client.audit(last)
    header = ["Time", "User", "From", "Action", "Details"]
    print_json({"entries": entries}) if json else print_table(header, map(_audit_row, entries), len(header))


def _audit_row(entry: dict[str, Any]) -> list[str]:
    from gpufleet.cli.client.wording import clock

    details = " ".join(f"{key}={value!r}" for key, value in entry["details"].items() if value and key != "created")
    return [clock(entry["time"]), entry["user"], entry["address"], entry["action"], details]


@c.calling
def backup(
    client: "Client",
    out: Annotated[Path, Option(metavar="FILE", help="The copy to write.")],
) -> None:
    """Copy the service's database, while it runs or not."""
    from gpufleet.cli.terminal import say

    client.backup(out)
    say(f"Wrote {out}. To restore it, stop the service, delete its gpufleet.db*, and copy this to gpufleet.db.")


@c.calling
def release(
    client: "Client",
    jobs: Annotated[list[str] | None, Argument(metavar="[JOB...]", help="Held jobs that have not run since.")] = None,
    all_jobs: Annotated[bool, Option("--all-jobs", help="Every held job.")] = False,
    token: Annotated[list[str] | None, Option(metavar="ID", help="A held token that was not revoked since.")] = None,
    renting: Annotated[bool, Option("--renting", help="Rent again. First lower the cap by what was lost.")] = False,
    budgets: Annotated[bool, Option("--budgets", help="Start jobs under budgets again. First lower those.")] = False,
    json: o.Json = False,
) -> None:
    """Release what was held after a restore."""
    from gpufleet.cli.terminal import print_json, say
    from gpufleet.report.wording import counted

    released = client.release(jobs or (), all_jobs=all_jobs, tokens=token or (), renting=renting, budgets=budgets)
    counts = f"{counted(len(released['jobs']), 'job')} and {counted(len(released['tokens']), 'token')}"
    more = " Jobs may rent again." * renting + " Jobs may start under budgets again." * budgets
    print_json(released) if json else say(f"Released {counts}.{more}")


@c.calling
def export(
    client: "Client",
    out: Annotated[Path, Option(metavar="DIR", help="Where to write trace.csv and fleet.yaml.")] = Path("history"),
) -> None:
    """Write the service's history as a trace to replay."""
    import shlex

    from gpufleet.cli.terminal import progress_bar, say

    with progress_bar("Exporting"):
        trace, fleet = client.export(out)
    say(f"Replay it with: gpufleet simulate {shlex.quote(str(trace))} --fleet {shlex.quote(str(fleet))}")
