"""Retry-After, from a stand-in for an API server that is overloaded."""

import json
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.client.api import Api
from gpufleet.formats.backends.kubernetes import KubernetesSection

from support.serving import saved


@pytest.fixture
def overloaded():
    """A client, the refusals that its server will give, and the times of the requests."""
    refusals, times = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            times.append(time.monotonic())
            pause, message = refusals.pop(0) if refusals else (None, "done")
            self.send_response(429 if pause else 200)
            self.send_header("Retry-After", str(pause))
            self.end_headers()
            self.wfile.write(json.dumps({"message": message}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        config = {"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c"}}]}
        config["clusters"] = [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}]
        with closing(Api(KubernetesSection(kubeconfig=saved(config, "config")))) as api:
            yield api, refusals, times
        server.shutdown()


def test_a_throttled_request_is_repeated_after_the_pause(overloaded):
    api, refusals, times = overloaded
    refusals.append((1, "Too many requests"))
    assert api.change("POST", "/", {}) == {"message": "done"}
    assert times[1] - times[0] >= 1


def test_nothing_is_sent_during_a_long_pause(overloaded):
    api, refusals, times = overloaded
    refusals.append((50, "Too many requests"))
    for _ in range(2):
        with pytest.raises(UnreachableError, match="overloaded"):
            api.change("POST", "/", {})
    assert len(times) == 1


def test_a_disruption_budgets_refusal_pauses_nothing(overloaded):
    api, refusals, _ = overloaded
    refusals.append((50, "Cannot evict pod as it would violate the pod's disruption budget."))
    with pytest.raises(RefusedError):
        api.change("POST", "/", {})
    assert api.change("POST", "/", {}) == {"message": "done"}
