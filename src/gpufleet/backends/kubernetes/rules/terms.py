"""The affinity and spread terms that some pod has now, found by the labels of the pods that they may select."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.affinity import Term

_Label = tuple[str, str]
_NAMESPACE, _EVERY_POD = "/namespace", ("", "")  # no label has such a key


class TermIndex:
    def __init__(self, terms: Iterable[Term] = ()) -> None:
        self._users: Counter[Term] = Counter()
        self._by_label: defaultdict[_Label, set[Term]] = defaultdict(set)
        for term in terms:
            self.count(term, 1)

    def __bool__(self) -> bool:
        return bool(self._users)

    def count(self, term: Term, change: int) -> bool:
        """One more or one less pod has the term. Returns whether it was the first or the last."""
        users = self._users[term] = self._users[term] + change
        if users and users != change:
            return False
        for label in _labels_of(term):
            self._by_label[label] ^= {term}
            if not self._by_label[label]:
                del self._by_label[label]
        if not users:
            del self._users[term]
        return True

    def selecting(self, pod: Pod) -> Iterator[Term]:
        for label in (*pod.labels.items(), (_NAMESPACE, pod.namespace), _EVERY_POD) if self._users else ():
            for term in self._by_label.get(label, ()):
                if term.pods.selects(pod.namespace, pod.labels):
                    yield term


def _labels_of(term: Term) -> set[_Label]:
    """Every pod that the term selects has exactly one of these."""
    for key, operator, values in sorted(term.pods.requirements):
        if operator == "In":
            return {(key, value) for value in values}
    return {_EVERY_POD} if term.pods.namespaces is None else {(_NAMESPACE, name) for name in term.pods.namespaces}
