"""Kubernetes's rules for matching labels and tolerating taints."""

import re
from collections.abc import Iterable, Mapping, Sequence

from gpufleet.translate.kubernetes.objects import Object

Labels = Mapping[str, str]

Requirement = tuple[str, str, tuple[str, ...]]
"""A label's key, an operator and its values."""

_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,18}")


def meets_a_term(terms: Iterable[Object], name: str, labels: Labels) -> bool:
    """Of a node selector. An empty term matches no node."""
    for term in terms:
        on_labels, on_fields = term.get("matchExpressions") or (), term.get("matchFields") or ()
        if (on_labels or on_fields) and _meets(on_labels, labels) and _meets(on_fields, {"metadata.name": name}):
            return True
    return False


def selects(selector: Object | None, labels: Labels) -> bool:
    """By a label selector. None selects nothing, and an empty one everything."""
    if selector is None:
        return False
    return has_all(selector.get("matchLabels") or {}, labels) and _meets(selector.get("matchExpressions") or (), labels)


def requirements_of(selector: Object) -> list[Requirement]:
    """Of a label selector."""
    rules = selector.get("matchExpressions") or ()
    return [
        *((key, "In", (value,)) for key, value in (selector.get("matchLabels") or {}).items()),
        *((rule["key"], rule["operator"], tuple(sorted(rule.get("values") or ()))) for rule in rules),
    ]


def has_all(wanted: Labels, labels: Labels) -> bool:
    return all(labels.get(key) == value for key, value in wanted.items())


def tolerates(tolerations: Iterable[Object], taint: Object) -> bool:
    return any(
        each.get("effect") in (None, "", taint["effect"])
        and each.get("key") in (None, "", taint["key"])
        and _tolerates_value(each.get("operator"), each.get("value", ""), taint.get("value", ""))
        for each in tolerations
    )


def _tolerates_value(operator: str | None, tolerated: str, value: str) -> bool:
    if operator in ("Gt", "Lt"):
        return bool(_DECIMAL.fullmatch(tolerated) and _DECIMAL.fullmatch(value)) and holds(operator, value, [tolerated])
    return operator == "Exists" or tolerated == value


def _meets(rules: Iterable[Object], labels: Labels) -> bool:
    return all(holds(rule["operator"], labels.get(rule["key"]), rule.get("values") or []) for rule in rules)


def holds(operator: str, value: str | None, values: Sequence[str]) -> bool:
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return (operator == "Gt" and difference > 0) or (operator == "Lt" and difference < 0)
