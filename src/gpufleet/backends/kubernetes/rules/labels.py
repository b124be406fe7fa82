"""Finds the nodes that meet a node selector, without trying each node where a term names a label's values."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.selectors import Labels, meets_a_term


class LabelIndex:
    """For one state of the nodes."""

    def __init__(self, nodes: Mapping[str, Labels]) -> None:
        self.nodes = nodes
        self._by_label: dict[tuple[str, str], list[str]] | None = None
        self._found: dict[str, frozenset[str]] = {}

    def meeting(self, terms: list[Object]) -> frozenset[str]:
        if (key := repr(terms)) not in self._found:
            pairs = ((term, name) for term in terms for name in self._candidates(term))
            self._found[key] = frozenset(name for term, name in pairs if meets_a_term([term], name, self.nodes[name]))
        return self._found[key]

    def _candidates(self, term: Object) -> Iterable[str]:
        rule = next((rule for rule in term.get("matchExpressions") or () if rule["operator"] == "In"), None)
        if rule is None:
            return self.nodes
        if self._by_label is None:
            by_label = defaultdict(list)
            for name, labels in self.nodes.items():
                for label in labels.items():
                    by_label[label].append(name)
            self._by_label = by_label
        return [name for value in rule["values"] for name in self._by_label.get((rule["key"], value), ())]
