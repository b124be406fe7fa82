"""What a grouper says of a pod, and what several groupers share."""

from collections.abc import Mapping
from typing import NamedTuple

from gpufleet.translate.kubernetes.objects import Object

NAMED_GROUP = "gang"
"""The kind of a gang whose pods name their group, by whichever convention."""


class Gang(NamedTuple):
    """The pods of a namespace that have the same `kind` and `name`. `size` of them start together.

    The size is None without the object that gives it. If `awaits` names that object, the pods wait for it.
    """

    kind: str
    name: str
    size: int | None
    awaits: str = ""
    ended: int = 0  # members that have ended for good, as far as their controller says
    role: str = ""
    role_size: int | None = None  # the most members that have this pod's role
    may_be_sweep: bool = False  # if it could never fit whole, its pods are placed one by one


def with_same_scheduler(templates: Mapping[str, Object], own: str) -> list[str]:
    """The roles whose pod templates name the scheduler that the role `own` does. No other could join its gang."""

    def scheduler(template: Object) -> str:
        return str((template.get("spec") or {}).get("schedulerName") or "default-scheduler")

    return [role for role, template in templates.items() if scheduler(template) == scheduler(templates[own])]


def count(holder: Object, key: str, default: int) -> int:
    return default if holder.get(key) is None else int(holder[key])
