"""Rules about what else is on or near a task's node: affinity, anti-affinity, spread and a node's other resources.

Tasks carry tags, and a rule counts the tasks that have one tag in each topology domain. The backend decides what a tag
stands for, such as being selected by a label selector, so tasks that no rule is about have none and stay alike.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

EACH_HOST, WHOLE_CLUSTER = "", "*"
"""Topology keys that need no label."""


class RuleKind(Enum):
    """What the domain of a task's node must have, of the rule's tag."""

    AFFINITY = auto()  # some; the first task to carry the tag may go to any domain
    ANTI_AFFINITY = auto()  # none
    EXCLUSIVE = auto()  # none, because the tag is a thing that only one task can use, such as a port
    SPREAD = auto()  # with the task, at most `max_skew` more than the domain that has least
    LIMIT = auto()  # with the task, no more than the host's limit
    OWN_LIMIT = auto()  # with the task, no more tasks than the rule's own `limits` allow


class Tag(NamedTuple):
    """Tasks on one host whose tags name the same `shared` thing, such as a volume, count once between them."""

    name: str
    amount: int = 1
    shared: str = ""


class Rule(NamedTuple):
    """Hosts with the same value of the label `key` are one domain."""

    kind: RuleKind
    tag: str
    key: str = EACH_HOST
    weight: int = 0  # of a rule that is only preferred
    max_skew: int = 1
    min_domains: int = 1  # with fewer, the least that a domain has is taken to be 0
    hosts: frozenset[str] | None = None  # the only ones that a spread counts
    limits: tuple[tuple[int, frozenset[str]], ...] = ()  # each with its nodes; any other node has none


class TaskRules(NamedTuple):
    """`preferred_nodes` have scores, and the highest wins. Each kind of `preferred` rule adds from 0 to 2."""

    tags: tuple[Tag, ...] = ()
    required: tuple[Rule, ...] = ()
    preferred: tuple[Rule, ...] = ()
    preferred_nodes: tuple[tuple[float, frozenset[str]], ...] = ()


class Host(NamedTuple):
    """A machine as rules see it. It is several `nodes` if it has several kinds of GPU, and none if it is rented.

    `limits` are by tag. Hosts share a limit if they have the same value of a label that is named like the tag.
    """

    nodes: tuple[str, ...]
    labels: Mapping[str, str]
    limits: Mapping[str, int] = {}
    tags: tuple[Tag, ...] = ()  # of what runs there and is no job's task


Hosts = Mapping[str, Host]
