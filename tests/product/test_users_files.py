"""A command replaces or removes only what gpufleet wrote, and never an input."""

import os
import shutil
import time
from pathlib import Path

import polars as pl
import pytest

import gpufleet
from gpufleet import InputError
from gpufleet.replay.replay import replay
from gpufleet.service.private import state_folder

from support.build import command, write

RELEASED = Path(__file__).with_name("stored") / "0.1.0"
JOBS = "job_id,submit_time,duration,gpus\n" + "".join(f"j{n},{n * 50},100,4\n" for n in range(60))
FLEET = "clusters: [{name: a, nodes: [{count: 1, gpus: 8}]}]\nclouds: [{name: c, price_per_gpu_hour: 1}]\n"
REPLAY = "t.csv --fleet f.yaml --policy fifo"

# Each command, the module and function that do its long work, and files that it writes to out/.
COMMANDS = {
    "simulate": (f"simulate {REPLAY} --out out", "simulate.replay", ["jobs.csv", "summary.json", "report.html"]),
    "compare": (f"compare {REPLAY} --out out", "compare.replayed", ["comparison.json", "fifo/jobs.csv", "report.html"]),
    "demo": ("demo --out out", "demo.synthesize", ["demo-fleet.yaml", "auto/report.html"]),
    "plan": (
        f"plan {REPLAY} --goal mean_delay=1h --repeats 1 --out out",
        "plan.planner.run_searches",
        ["plan.json", "plan.html", "fleet-for-fifo.yaml"],
    ),
    "sweep": (f"sweep {REPLAY} --out out", "runner.resume_log.replayed", ["sweep.csv"]),
    "pack": (f"pack {REPLAY} --out out", "pack.pack_pods", ["pack.json", "pack.html"]),
    "partition": ("partition train serve --out out", "partition.best_shares", ["partition.json", "partition.html"]),
    "generate": ("generate --jobs 5 --gpus 8 --out out/made.csv", "demo.synthesize", ["made.csv"]),
    "train": ("train t.csv --fleet f.yaml --rounds 1 --workers 1 --out out/p.yaml", "train.open_runner", ["p.yaml"]),
    "import-fleet": ("import-fleet 2x8 --out out/fleet.yaml", None, ["fleet.yaml"]),
}
SIMULATE = COMMANDS["simulate"][0]


@pytest.fixture(autouse=True)
def _inputs(_in_scratch_folder):
    write("t.csv", JOBS)
    write("f.yaml", FLEET)


def snapshot():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def users_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    write(name, "months of work\n")


def assert_refused(capsys, line, file):
    before = snapshot()
    result = command(capsys, line)
    assert snapshot() == before
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert result.err.startswith(f"Error: {file}: ")
    assert "another --out" in result.err


@pytest.mark.parametrize(("name", "file"), [(name, file) for name, (*_, files) in COMMANDS.items() for file in files])
def test_a_users_file_in_the_way_stops_the_command_before_its_work(capsys, monkeypatch, name, file):
    line, work, _ = COMMANDS[name]
    users_file(f"out/{file}")
    if work:
        monkeypatch.setattr(f"gpufleet.study.{work}", lambda *_, **__: pytest.fail("the work began"))
    assert_refused(capsys, line, f"out/{file}")


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "demo"])
def test_own_output_is_replaced_until_the_user_edits_it(capsys, name):
    line, _, (file, *_) = COMMANDS[name]
    other = {"partition": line.replace("serve", "embed"), "import-fleet": line.replace("2x8", "3x8")}
    assert command(capsys, line).code == 0
    assert command(capsys, other.get(name, f"{line} --seed 1")).code == 0
    Path("out", file).write_text(Path("out", file).read_text().replace("1", "2", 1))
    assert_refused(capsys, line, f"out/{file}")


@pytest.mark.parametrize("name", ["simulate", "compare"])
@pytest.mark.parametrize("had_report", [False, True])
def test_no_report_leaves_a_users_report_alone(capsys, name, had_report):
    if had_report:
        command(capsys, COMMANDS[name][0])
    users_file("out/report.html")
    assert command(capsys, f"{COMMANDS[name][0]} --no-report").code == 0
    assert Path("out/report.html").read_text() == "months of work\n"


def test_a_file_that_appears_during_the_replay_is_kept(monkeypatch):
    monkeypatch.setattr("gpufleet.study.simulate.replay", lambda *given: users_file("out/jobs.csv") or replay(*given))
    with pytest.raises(InputError, match=r"jobs\.csv"):
        gpufleet.simulate("t.csv", "f.yaml", out="out")
    assert [path.name for path in Path("out").iterdir()] == ["jobs.csv"]
    assert Path("out/jobs.csv").read_text() == "months of work\n"


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("jobs.csv", "simulate in.yaml --fleet f.yaml --out out"),
        ("replayed-fleet.yaml", "simulate t.csv --fleet in.yaml --out out"),
    ],
)
def test_own_output_that_is_an_input_through_a_link_is_kept(capsys, link, file, line):
    command(capsys, f"{SIMULATE} --no-report")
    link(f"out/{file}", "in.yaml")
    assert_refused(capsys, line, f"out/{file}")


def test_inputs_are_kept_when_they_are_passed_as_objects(monkeypatch):
    gpufleet.simulate("t.csv", "f.yaml", out="out", report=False)
    with pytest.raises(InputError, match=r"replayed-fleet\.yaml: writing the results would replace this"):
        gpufleet.simulate("t.csv", gpufleet.read_fleet("out/replayed-fleet.yaml"), out="out")
    trace = gpufleet.read_trace("out/jobs.csv")
    monkeypatch.chdir("out")
    with pytest.raises(InputError, match=r"jobs\.csv: writing the results would replace this"):
        gpufleet.simulate(trace, "1x8", out=".")


def test_a_file_that_the_fleet_file_names_is_an_input(capsys):
    Path("out").mkdir()
    write("out/links.csv", "node,leaf\na-0,rack\n")
    write("f.yaml", "clusters: [{name: a, nodes: [{count: 1, gpus: 8}], fabric: {topology: out/links.csv, spines: 1}}]")
    assert_refused(capsys, SIMULATE, "out/links.csv")
    assert "would replace this input" in command(capsys, SIMULATE).err


def test_an_imported_fleet_is_not_replaced_by_an_import_that_reads_it(capsys):
    command(capsys, "import-fleet 2x8")
    write("n.csv", "node,gpus\nn,8")
    assert_refused(capsys, "import-fleet fleet.yaml n.csv", "fleet.yaml")


@pytest.mark.parametrize("make", [os.mkfifo, lambda name: Path(name).symlink_to("nowhere")], ids=["pipe", "link"])
def test_links_and_special_files_are_kept(capsys, make):
    make("made.csv")
    assert_refused(capsys, "generate --jobs 5 --out made.csv", "made.csv")


@pytest.mark.parametrize("name", [".finished-replays.jsonl", ".gpufleet-checksums"])
def test_a_users_file_with_the_name_of_a_hidden_log_is_kept(capsys, name):
    users_file(f"out/{name}")
    assert_refused(capsys, COMMANDS["sweep"][0], f"out/{name}")


def test_a_plan_with_no_answer_removes_the_fleet_of_an_earlier_plan(capsys):
    line = COMMANDS["plan"][0]
    command(capsys, line)
    assert Path("out/fleet-for-fifo.yaml").exists()
    unreachable = command(capsys, f"{line} --goal max_delay=1 --node-mtbf 50 --repair-time 5 --json")
    assert unreachable.json["sizes"][0]["nodes"] is None
    assert not Path("out/fleet-for-fifo.yaml").exists()


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
@pytest.mark.parametrize("name", [folder.name for folder in sorted(RELEASED.iterdir())])
def test_the_output_of_the_first_release_is_replaced(capsys, name, copy):
    shutil.copytree(RELEASED / name, "out", copy_function=copy)
    assert command(capsys, COMMANDS[name][0]).code == 0


@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("simulate", "jobs.csv", "data_bytes\n", "data_bytes,my_note\n"),
        ("simulate", "jobs.csv", ",90,", ",80,"),
        ("simulate", "allocations.csv", "\n", "\r\n"),
        ("simulate", "replayed-fleet.yaml", "clusters:", "clusters:  # ours"),
        ("simulate", "report.html", "</html>", "</html><p>My notes"),
        ("sweep", "sweep.csv", ",", ";"),
        ("generate", "made.csv", "user-", "ada-"),
    ],
)
def test_edited_output_of_the_first_release_is_kept(capsys, name, file, old, new):
    shutil.copytree(RELEASED / name, "out", copy_function=shutil.copy)
    Path("out", file).write_bytes(Path("out", file).read_bytes().replace(old.encode(), new.encode()))
    assert_refused(capsys, COMMANDS[name][0], f"out/{file}")


def test_a_later_edit_of_the_first_releases_output_shows_by_its_time(capsys):
    shutil.copytree(RELEASED / "plan", "out")
    fleet = Path("out/fleet-for-fifo.yaml")
    fleet.write_text(fleet.read_text().replace("count: 1", "count: 4"))
    os.utime(fleet, (time.time() + 60,) * 2)
    assert_refused(capsys, COMMANDS["plan"][0], fleet)


def test_an_edit_of_the_first_releases_output_shows_after_a_copy_that_keeps_times(capsys):
    shutil.copytree(RELEASED / "plan", "old")
    for file in Path("old").iterdir():
        os.utime(file, (time.time() - 7200,) * 2)
    fleet = Path("old/fleet-for-fifo.yaml")
    fleet.write_text(fleet.read_text().replace("count: 1", "count: 4"))
    shutil.copytree("old", "out")
    assert_refused(capsys, COMMANDS["plan"][0], "out/fleet-for-fifo.yaml")


@pytest.mark.parametrize("option", ["", "--no-report"])
def test_an_edit_of_the_first_releases_output_that_nothing_shows_is_saved(capsys, option):
    shutil.copytree(RELEASED / "simulate", "old")
    edited = Path("old/report.html").read_bytes().replace(b"<body>", b"<body><p>My notes")
    Path("old/report.html").write_bytes(edited)
    shutil.copytree("old", "out", copy_function=shutil.copy)
    for seed in (0, 1):
        assert command(capsys, f"{SIMULATE} {option} --seed {seed}").code == 0
    assert [file.read_bytes() for file in Path("out/.gpufleet-replaced").glob("*-report.html")] == [edited]


@pytest.mark.parametrize(
    ("first", "second", "file"),
    [
        (SIMULATE, "generate --jobs 5 --out out/jobs.csv", "jobs.csv"),
        ("generate --jobs 5 --out out/jobs.csv", SIMULATE, "jobs.csv"),
        (COMMANDS["train"][0], "import-fleet 2x8 --out out/p.yaml", "p.yaml"),
        (COMMANDS["import-fleet"][0], "export --out out", "fleet.yaml"),
    ],
)
def test_the_output_of_another_command_is_kept(capsys, first, second, file):
    assert command(capsys, first).code == 0
    assert_refused(capsys, second, f"out/{file}")


def test_a_run_of_the_first_release_is_not_replaced_by_a_generated_trace(capsys):
    shutil.copytree(RELEASED / "simulate", "out")
    assert_refused(capsys, "generate --jobs 5 --out out/jobs.csv", "out/jobs.csv")


def test_measuring_a_curve_keeps_a_users_profile(cuda):
    from gpufleet.runtime import measure_curve

    users_file("chat.csv")
    with pytest.raises(InputError, match=r"chat\.csv: gpufleet does not recognise"):
        measure_curve("chat", print, "chat.csv")


def leave_as_the_first_release_did(folder):
    columns = "job_id submit_time duration gpus cpus memory_bytes workers gpu_type cluster user team name priority"
    columns += " time_limit checkpointable comm_share collective network"
    pl.read_csv(folder / "trace.csv", infer_schema=False).select(columns.split()).write_csv(folder / "trace.csv")
    (folder / ".gpufleet-checksums").unlink(missing_ok=True)
    for name in ("fleet.yaml", "trace.csv"):
        (folder / name).touch()


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
def test_export_and_backup_replace_only_their_own_files(capsys, running):
    write("live.yaml", "clusters: [{name: a, backend: {kind: local}, nodes: [{count: 1, gpus: 1}]}]")
    with gpufleet.serve("live.yaml", port=0) as service:
        client = gpufleet.Client()
        client.wait(client.submit(["true"])["job"]["id"], 60)
        if not running:
            service.close()
        copy = state_folder(None) / "recovery.db"
        assert command(capsys, f"backup --out {copy}").err.startswith(f"Error: {copy}: ")
        for line, file in (("export --out out", "out/fleet.yaml"), ("backup --out out/copy.db", "out/copy.db")):
            assert command(capsys, line).code == 0
            assert Path(file).stat().st_mode & 0o077 == 0
            assert command(capsys, line).code == 0
            leave_as_the_first_release_did(Path("out"))
            assert command(capsys, line).code == 0
            users_file(file)
            result = command(capsys, line)
            assert Path(file).read_bytes() == b"months of work\n"
            assert (result.code, result.err.startswith(f"Error: {file}: ")) == (2, True)
