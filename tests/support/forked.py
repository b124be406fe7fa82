"""Real processes that start quickly, because they are forked from one that has already imported the service."""

import multiprocessing
import os
import sys

import gpufleet
from gpufleet.service.client.jobfiles import fields_of

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["gpufleet.cli", "gpufleet.service.serve", "gpufleet.service.server"])


class Forked:
    """`function(*arguments)` in this folder and environment, with the methods of `Popen` that the tests need.

    What it prints is appended to `log`.
    """

    def __init__(self, log, function, *arguments):
        self._process = _CONTEXT.Process(target=_run, args=(dict(os.environ), log, function, arguments))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        assert self.poll() is not None, "it does not end"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _run(environment, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
    function(*arguments)


def print_refusal(kind, name):
    """Of a trace, a fleet or a manifest. It is here because a new process cannot import a module of tests."""
    readers = {"trace": gpufleet.read_trace, "fleet": gpufleet.read_fleet}
    try:
        readers.get(kind, lambda name: fields_of([name], "kubernetes", None, {}))(name)
    except gpufleet.InputError as error:
        print(error)
