"""What the API server of the tests is too old for, or the differential test cannot set up."""

import pytest

from gpufleet.translate.kubernetes.resources import resources_of
from gpufleet.translate.kubernetes.selectors import tolerates


@pytest.mark.parametrize(
    ("operator", "value", "tolerated"),
    [("Gt", "951", True), ("Gt", "950", False), ("Lt", "-3", True), ("Lt", "0900", False), ("Gt", "high", False)],
)
def test_a_numeric_toleration_compares_the_taints_value_with_its_own(operator, value, tolerated):
    taint = {"key": "sla", "value": value, "effect": "NoSchedule"}
    assert tolerates([{"key": "sla", "operator": operator, "value": "950"}], taint) is tolerated


@pytest.mark.parametrize(("asked", "reason", "held"), [("1", "", 4), ("9", "Deferred", 9), ("9", "Infeasible", 4)])
def test_a_pod_that_is_resized_holds_the_larger_amount_unless_that_can_never_be_had(asked, reason, held):
    container = {"name": "main", "resources": {"requests": {"cpu": asked, "nvidia.com/gpu": "1"}}}
    status = {"name": "main", "resources": {"requests": {"cpu": "2"}}, "allocatedResources": {"cpu": "4"}}
    conditions = [{"type": "PodResizePending", "reason": reason}] if reason else []
    pod = {"spec": {"containers": [container]}, "status": {"containerStatuses": [status], "conditions": conditions}}
    assert resources_of(pod) == {"cpu": held, "nvidia.com/gpu": 1}
