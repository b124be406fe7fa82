"""The login and logout commands."""

from gpufleet.cli import options as o
from gpufleet.cli.client import options as c


def login(server: c.Server = None, ca: c.Ca = None, json: o.Json = False) -> None:
    """Sign in to a service with your organisation's account."""
    from gpufleet.cli.client.wording import clock
    from gpufleet.cli.terminal import print_json, say
    from gpufleet.service.client.login import login as sign_in

    session = sign_in(server, ca=ca)
    if json:
        print_json(session)
        return
    say(f"You are signed in to {session['server']} as {session['user']} until {clock(session['expires'])}.")


def logout(json: o.Json = False) -> None:
    """End the session that `login` began."""
    from gpufleet.cli.terminal import print_json, say
    from gpufleet.service.client.login import logout as sign_out

    ended = sign_out()
    if json:
        print_json(ended)
    elif ended["problem"]:
        say(f"The session is deleted here, but the service keeps it until it expires. {ended['problem']}")
    else:
        say(f"You are signed out of {ended['server']}." if ended["server"] else "You were not signed in.")
