"""Real services on loopback, and waiting for what they do."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import yaml

from gpufleet import Client, ServiceError
from gpufleet.cli import main

from support.forked import Forked

WAIT = "echo up; until [ -e go ]; do sleep 0.05; done"
"""A shell script that runs until a file named go appears."""


def until(condition, deadline=60):
    """The condition's first true value."""
    end = time.monotonic() + deadline
    while not (value := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.03)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def saved(content, name="fleet.yaml"):
    Path(name).write_text(yaml.safe_dump(content), encoding="utf-8")
    return name


def backend_of(kube, **settings):
    return {"kind": "kubernetes", "kubeconfig": str(kube.kubeconfig), "namespaces": {"*": "default"}, **settings}


class Process:
    """`gpufleet serve` in a process of its own, with its state in `state`."""

    def __init__(self, *options, log="service.log", after=None):
        self._arguments = ["serve", "--state=state", "--port=0", *options]
        self.log, self.client = Path(log), Client(state="state")
        if after:
            after.ready()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen([sys.executable, "-m", "gpufleet", *self._arguments], stderr=log)
        return self

    def ready(self):
        def answers():
            assert self._process.poll() is None, self.log.read_text()[-3000:]
            try:
                return self.client.fleet()
            except ServiceError:
                return None

        until(answers)
        return self

    def kill(self, number=signal.SIGKILL):
        self.signal(number)
        return self.wait()

    def signal(self, number):
        self._process.send_signal(number)

    def wait(self):
        return self._process.wait(60)


class ForkedProcess(Process):
    """For tests that need a process to kill, but not a fresh interpreter, which takes seconds to start."""

    def start(self):
        self._process = Forked(self.log, main, self._arguments)
        return self
