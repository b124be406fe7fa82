"""Which messages the control loop makes for webhooks, and the order in which a backlog gives them out."""

import json
from dataclasses import replace

import pytest

from gpufleet.backends.base import Phase
from gpufleet.backends.errors import DiskFullError
from gpufleet.controller.webhooks import backlog as backlogs
from gpufleet.controller.webhooks.backlog import LONGEST_WAIT, Backlog, Message
from gpufleet.formats.backends.webhooks import Webhook

from support.live import Bench, Memory

HOOK = Webhook("hook", "https://127.0.0.1/")


def bench_of(cluster, **options):
    bench = Bench(cluster, **options)
    bench.settings = replace(bench.settings, fleet=replace(bench.settings.fleet, webhooks=(HOOK,)))
    return bench.restart().settle()


def delivered(bench):
    backlog, bodies = bench.controller.webhooks.backlogs["hook"], []
    while message := backlog.next(bench.now):
        backlog.succeed(message)
        bodies.append(json.loads(message.body))
    bench.settle()
    return bodies


def events(bench):
    return [(each["data"]["id"], each["type"], each["data"]["restarts"]) for each in delivered(bench.settle())]


def test_each_start_stop_and_end_is_told_once_also_across_restarts():
    cluster = Memory("c", [8, 8])
    cluster.add("theirs", 8, on="n1", managed=False)
    cluster.add("low", 8, checkpointable=True)
    bench = bench_of(cluster).restart()
    assert events(bench) == [("c/low", "job.started", 0)]
    cluster.add("high", 8, priority=5, time=bench.now)
    stopped, started = delivered(bench.restart().settle(1).settle(1))
    assert (stopped["type"], stopped["data"]["phase"], stopped["data"]["nodes"]) == ("job.stopped", "waiting", ["n0"])
    assert "c/high" in stopped["data"]["reason"]
    assert started["text"] == "Job `c/high` started in `c`, with 8 GPUs."
    cluster.finish("high")
    assert events(bench) == [("c/high", "job.ended", 0), ("c/low", "job.started", 1)]
    cluster.finish("theirs")
    assert events(bench.restart()) == bench.database.read("SELECT * FROM webhook_messages") == []


def test_a_start_is_told_only_if_it_happened():
    cluster = Memory("c", [8])
    cluster.add("refused", 8)
    cluster.refuses["start", "refused"] = ""
    bench = bench_of(cluster)
    assert ("start", "refused") in cluster.calls
    assert events(bench) == []
    del cluster.jobs["refused"]
    assert events(bench) == [("c/refused", "job.ended", 0)]
    cluster.add("brief", 8)
    cluster.after = lambda verb, job: cluster.finish(job)  # no poll sees it running
    assert events(bench) == [("c/brief", "job.started", 0), ("c/brief", "job.ended", 0)]


def test_a_running_job_that_is_found_on_another_node_does_not_start_twice():
    cluster = Memory("c", [8, 8])
    cluster.add("a", 8)
    bench = bench_of(cluster)
    assert events(bench) == [("c/a", "job.started", 0)]
    cluster.jobs["a"].tasks = tuple(task._replace(node="n1") for task in cluster.jobs["a"].tasks)
    assert events(bench.restart().settle(60)) == []
    cluster.finish("a")
    [ended] = delivered(bench.settle())
    assert (ended["type"], ended["data"]["nodes"]) == ("job.ended", ["n1"])


def test_a_shadow_makes_no_message():
    cluster = Memory("c", [8])
    cluster.add("a", 4)
    cluster.add("b", 4, on="n0")
    bench = bench_of(cluster, shadow=True)
    cluster.finish("b")
    assert bench.settle().view("c/b").phase is Phase.SUCCEEDED
    assert (bench.controller.webhooks.backlogs, bench.database.read("SELECT * FROM webhook_messages")) == ({}, [])


def test_nothing_is_sent_before_it_is_on_disk(monkeypatch):
    def full():
        raise DiskFullError("full")

    cluster = Memory("c", [8])
    cluster.add("a", 8)
    delivered(bench := bench_of(cluster))
    cluster.finish("a")
    with monkeypatch.context() as patch:
        patch.setattr(bench.controller.store, "commit", full)
        assert events(bench) == []
    assert events(bench) == [("c/a", "job.ended", 0)]


def test_a_webhook_that_is_removed_leaves_nothing_behind(caplog):
    cluster = Memory("c", [8])
    cluster.add("a", 8)
    bench = bench_of(cluster).edit(cluster)
    assert bench.database.read("SELECT * FROM webhook_messages") == []
    assert "the webhook hook was removed, and 1 messages" in caplog.text


@pytest.mark.parametrize(
    "name",
    ["<!channel>", "@everyone <@U1>", "` [a](https://b.invalid) `", "a\n# b\u2028\x1b[2J\u202e\udc80", "&" * 9999],
    ids=["slack", "mention", "link", "controls", "long"],
)
def test_users_text_stays_text(name):
    cluster = Memory("c", [8])
    cluster.add("a", 8, label=name, user=name.encode(errors="replace").decode())
    [message] = delivered(bench_of(cluster))
    text = message["text"]
    assert message["data"]["name"] == name
    assert "".join(text.split("`")[::2]) == "Job  () of  started in , with 8 GPUs."
    assert not {"<", ">"} & set(text)
    assert text.replace("@\u200b", "").isprintable()
    assert "@" not in text.replace("@\u200b", "")
    assert len(text) < 2500


def backlog_of(*ids):
    """The first letter of an id is its job."""
    backlog = Backlog(HOOK)
    backlog.add([Message(id, id[0], 0.0, "") for id in ids], 0.0)
    return backlog


def attempts(backlog, seconds, refused):
    made = []
    for now in range(seconds):
        while message := backlog.next(now):
            made.append((now, message.id))
            backlog.fail(message, "no", now) if refused(message.id) else backlog.succeed(message)
    return made


def test_a_refused_message_backs_off_and_holds_up_only_its_own_job():
    made = attempts(backlog_of("a1", "b1", "a2", "b2"), 1200, lambda id: id == "a1")
    assert [each for each in made if each[1] != "a1"] == [(1, "b1"), (1, "b2")]
    assert [now for now, id in made if id == "a1"] == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1111]


def test_a_receiver_that_is_down_gets_one_request_a_second_and_every_job_its_turn():
    ids = [chr(256 + number) for number in range(400)]
    assert attempts(backlog_of(*ids), 400, lambda id: True) == list(enumerate(ids))


def test_a_receiver_may_ask_for_a_pause_and_new_settings_end_it():
    backlog = backlog_of("a1", "b1")
    backlog.fail(backlog.next(0), "slow down", 0, retry_after=1e9)
    assert (backlog.next(299), backlog.next(300).id) == (None, "b1")
    backlog.replace_webhook(replace(HOOK, url="https://127.0.0.1/other"))
    assert backlog.next(0)


def test_the_oldest_messages_are_dropped_and_counted(monkeypatch, caplog):
    monkeypatch.setattr(backlogs, "MOST_MESSAGES", 2)
    backlog = backlog_of("a1", "a2")
    on_its_way = backlog.next(0)
    backlog.add([Message("b1", "b", 10.0, "")], 10.0)
    backlog.succeed(on_its_way)
    assert (backlog.take_done(), backlog.next(10).id) == (["a1"], "a2")
    assert backlog.next(LONGEST_WAIT + 1).id == "b1"
    assert (backlog.view().waiting, backlog.view().dropped) == (1, 2)
    assert "loses its oldest messages, 2 so far" in caplog.text
