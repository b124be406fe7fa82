"""Turns what a user names after `submit` into the fields of a request."""

import codecs
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from gpufleet.formats.files import decode, read_bytes
from gpufleet.formats.limits import MOST_YAML_VALUES
from gpufleet.formats.objects import check_yaml_size
from gpufleet.model.errors import InputError

KINDS = ("command", "kubernetes", "slurm")
# Enough for `python` to mean the same in the job as in the shell. The rest may be secrets, and would be stored.
_INHERITED = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL")


def kind_of(words: Sequence[str], only_slurm_runs_scripts: Callable[[], bool]) -> str:
    """A manifest is known by its name, and an sbatch script by its name or an #SBATCH line."""
    path = Path(words[0])
    if path.suffix.casefold() in (".yaml", ".yml", ".json"):
        return "kubernetes"
    if path.suffix.casefold() in (".sbatch", ".slurm"):
        return "slurm"
    head = b""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(2**16).removeprefix(codecs.BOM_UTF8)
    if head.lstrip().startswith(b"#") and re.search(rb"^#SBATCH\s", head, re.MULTILINE):
        return "slurm"
    return "slurm" if head.startswith(b"#!") and only_slurm_runs_scripts() else "command"


def fields_of(words: Sequence[str], kind: str, cwd: str | None, env: Mapping[str, str]) -> dict[str, Any]:
    if kind == "kubernetes":
        if words[1:]:
            raise InputError(f"A manifest takes no arguments, and '{words[1]}' follows it. Put options before it.")
        return {"manifest": _manifest(Path(words[0])), "cwd": cwd, "env": dict(env) or None}
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    setting = {"cwd": str(Path(cwd or ".").absolute()), "env": inherited | dict(env)}
    if kind == "command":
        return setting | {"command": list(words)}
    path = Path(words[0])
    return setting | {"script": decode(read_bytes(path), path), "path": words[0], "args": list(words[1:])}


class _Loader(yaml.SafeLoader):
    """A date stays as it was written, as it does for kubectl."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _manifest(path: Path) -> dict[str, Any]:
    text = decode(read_bytes(path), path)
    try:
        documents = [json.loads(text)]  # JSON that is indented with tabs is no YAML
    except (ValueError, RecursionError):
        check_yaml_size(path, text, MOST_YAML_VALUES)
        try:
            documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(f"{path}, line {line}: {error.problem}. Check the indentation and quotes.") from None
        except (yaml.YAMLError, RecursionError, ValueError):
            documents = []
    if len(documents) > 1:
        raise InputError(f"{path} has {len(documents)} objects. Submit the Job alone, and apply the rest with kubectl.")
    if not documents or not isinstance(documents[0], dict) or not _is_json(documents[0]):
        raise InputError(f"{path}: this is not a Kubernetes manifest. Check that it is the right file.")
    return documents[0]


def _is_json(content: object) -> bool:
    with suppress(TypeError, ValueError, RecursionError):
        return bool(json.dumps(content))
    return False
