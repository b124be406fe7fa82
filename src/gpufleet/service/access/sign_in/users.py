"""Which user a person is, and what they may do, from what the provider says of them.

A user's name is also the Unix account that their commands run as, and it selects their namespaces and Slurm accounts.
So the default name is a verified e-mail address, and only `users` can give a name that has special rights.
"""

import pwd
import re
import time
from collections.abc import Mapping
from typing import Any

from gpufleet.backends.errors import ForbiddenError
from gpufleet.backends.local.account import own_name
from gpufleet.service.access.sessions import Session
from gpufleet.service.access.sign_in.settings import Group, SignInSettings
from gpufleet.service.access.tokens import USER_NAME

_SYSTEM_UIDS = (range(1000), range(60000, 65536))  # the second has nobody, and on Debian also slurm


def session_for(claims: Mapping[str, Any], settings: SignInSettings) -> Session:
    claimed = _claimed_name(claims, settings)
    groups = _groups_of(claimed, claims, settings)
    # Or a group that may read everything and one that may submit would add up to a full administrator.
    groups = [group for group in groups if not group.read_only] or groups
    return Session(
        _user_named(claimed, settings),
        admin=any(group.admin for group in groups),
        read_only=groups[0].read_only,
        teams=tuple(dict.fromkeys(team for group in groups for team in group.teams)),
        max_priority=max(group.max_priority for group in groups),
        expires=time.time() + settings.session,
        issuer=settings.issuer,
        subject=claims["sub"],
    )


def _claimed_name(claims: Mapping[str, Any], settings: SignInSettings) -> str:
    name = claims.get(settings.user_claim)
    if not name or not isinstance(name, str):
        raise ForbiddenError(
            f"The provider did not send the claim '{settings.user_claim}'. "
            "Ask an administrator to check `scopes` and `user_claim`."
        )
    if settings.user_claim == "email" and (verified := claims.get("email_verified")) not in (True, "true"):
        if verified is None:
            raise ForbiddenError(
                f"The provider does not say whether it has verified the address {name:.100}. "
                "Ask an administrator to have it send 'email_verified', or to choose another `user_claim`."
            )
        raise ForbiddenError(f"The provider has not verified the address {name:.100}. Verify it there first.")
    return _comparable(name)


def _comparable(name: str) -> str:
    """Addresses are the same in any case. Beyond ASCII they are left alone, since a Kelvin sign would become a k."""
    return name.lower() if "@" in name and name.isascii() else name


def _groups_of(name: str, claims: Mapping[str, Any], settings: SignInSettings) -> list[Group]:
    """In the order of the settings, so that a user's default team does not depend on the provider's order."""
    sent = claims.get(settings.groups_claim)
    names = {each for each in (sent if isinstance(sent, list) else [sent]) if isinstance(each, str)}
    groups = [
        group for key, group in settings.groups.items() if key in names or name in map(_comparable, group.members)
    ]
    if prefix := settings.team_prefix:
        teams = (each.removeprefix(prefix) for each in names - settings.groups.keys() if each.startswith(prefix))
        groups += [Group(teams=[team]) for team in sorted(teams) if team]
    if not groups:
        # Providers write groups as paths or ids, which an administrator can learn only from this.
        advice = (
            f"Ask an administrator to add you to one. The provider lists you in: {', '.join(sorted(names)):.300}"
            if names
            else f"Ask an administrator to check that the provider sends '{settings.groups_claim}'"
        )
        raise ForbiddenError(f"{name:.100} is in no group that may use this service. {advice}.")
    return groups


def _user_named(claimed: str, settings: SignInSettings) -> str:
    listed = {_comparable(name): user for name, user in settings.users.items()}
    if claimed in listed:
        return listed[claimed]
    user = claimed.removesuffix(f"@{settings.strip_domain.lstrip('@').lower()}") if settings.strip_domain else claimed
    if not re.fullmatch(USER_NAME, user) or user in listed.values() or _is_reserved(user):
        raise ForbiddenError(
            f"{claimed:.100} cannot have the user name '{user:.100}' here. "
            "Ask an administrator to give you one under `users`."
        )
    return user


def _is_reserved(user: str) -> bool:
    """Programs take a number for a user id, and a directory may know one account by several names."""
    if user.isdecimal() or user in ("root", own_name()):
        return True
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        return False
    return account.pw_name != user or any(account.pw_uid in uids for uids in _SYSTEM_UIDS)
