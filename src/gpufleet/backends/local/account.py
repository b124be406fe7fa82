"""Which Unix account a user's commands run as."""

import os
import pwd
from contextlib import suppress

from gpufleet.backends.errors import ForbiddenError


def own_name() -> str:
    """The service's account, or its number if it has no name, as in many containers."""
    with suppress(KeyError):
        return pwd.getpwuid(os.geteuid()).pw_name
    return str(os.geteuid())


def account_to_switch_to(user: str) -> str | None:
    """None for the service's own."""
    if user == own_name():
        return None
    if os.geteuid() != 0:
        raise ForbiddenError(
            f"This service runs as {own_name()} and cannot switch accounts, so it runs only that user's commands. "
            "Run it as root to share the machine."
        )
    try:
        return pwd.getpwnam(user).pw_name
    except KeyError:
        raise ForbiddenError(f"This machine has no Unix account named '{user}'. Ask for one to be made.") from None


def login_variables(user: str) -> dict[str, str]:
    """A command inherits nothing of the service's environment, which may hold its secrets."""
    variables = {"USER": user, "LOGNAME": user, "PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": "/"}
    with suppress(KeyError):
        account = pwd.getpwnam(user)
        variables |= {"HOME": account.pw_dir, "SHELL": account.pw_shell}
    return variables
