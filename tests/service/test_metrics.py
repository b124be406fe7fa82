from prometheus_client.parser import text_string_to_metric_families

from gpufleet.controller.views import ClusterView, FleetStatus, NodeView
from gpufleet.service.api.metrics import exposition


def node(*used, closed=""):
    return NodeView("n", "", "", closed, (*used, *[0.0] * (8 - len(used))), ())


def test_gangs_that_fit_leave_out_closed_nodes_and_clusters_that_do_not_answer():
    nodes = node(), node(), node(0.5, 1), node(closed="drained")
    clusters = ClusterView("a", "slurm", "", nodes), ClusterView("b", "slurm", "no answer", nodes[:1])
    status = FleetStatus(0.0, "auto", False, clusters, (), None, (), (), (), (), {}, 0.0)
    families = text_string_to_metric_families(exposition(status, {}).decode())
    (family,) = (each for each in families if each.name == "gpufleet_gangs_that_fit")
    found = {(each.labels["cluster"], int(each.labels["gpus"])): each.value for each in family.samples}
    assert [found["a", gpus] for gpus in (1, 2, 4, 8, 16, 32)] == [22, 11, 5, 2, 1, 0]
    assert {count for (cluster, _), count in found.items() if cluster == "b"} == {0}
