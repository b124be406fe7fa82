"""Completion in a real bash, set up as the docs say."""

import os
import subprocess
import sys
from pathlib import Path

import typer

from gpufleet.cli import app
from gpufleet.cli.completion import PRESET_NAMES
from gpufleet.policy.presets import PRESETS

SCRIPT = """
gpufleet --install-completion >/dev/null
source ~/.bashrc
COMP_WORDS=(gpufleet simulate --policy f) COMP_CWORD=3
PYTHONPROFILEIMPORTTIME=1 $(complete -p gpufleet | sed 's/.* -F //; s/ .*//') gpufleet
echo "${COMPREPLY[@]}"
"""


def test_bash_completes_presets_with_no_heavy_import(tmp_path):
    env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
    done = subprocess.run(["bash", "--norc", "-c", SCRIPT], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["fifo", "fgd"]
    imported = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "gpufleet.cli" in imported
    assert not imported & {"numpy", "polars", "httpx", "yaml", "gpufleet.scheduler"}


def test_every_policy_option_offers_every_preset():
    assert sorted(PRESET_NAMES) == sorted(PRESETS)
    commands = typer.main.get_command(app).commands.values()
    options = [(command, each) for command in commands for each in command.params if "--policy" in each.opts]
    assert len(options) > 4
    for command, option in options:
        offered = option.shell_complete(typer.Context(command), "vc")
        assert [each.value for each in offered] == ["vclos"], command.name
