"""The build backend: Hatchling, with a hook that compiles the scheduler's core with mypyc. See docs/installing.md.

Run as a script, it only checks that mypyc accepts the code, which needs no C compiler.
"""

import contextlib
import io
import os
import shutil
import sys
import sysconfig
import tomllib
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import hatchling.build
from hatchling.build import *  # noqa: F403
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import BaseError, CCompilerError

ROOT = Path(__file__).resolve().parent
MYPY = "mypy>=2.5,<2.6"

# What else is installed must not change the generated code.
MYPY_OPTIONS = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
MYPY_OPTIONS += ["--disable-error-code=type-abstract"]  # as in pyproject.toml

# Floats must round as the interpreter rounds them. A newer compiler's warnings about generated code are no failure.
GCC_OPTIONS = ["-fno-fast-math", "-ffp-contract=off", "-fno-builtin-pow", "-Wno-error"]
GCC_OPTIONS += ["-fno-plt"]  # the generated code calls into Python all the time


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    """An editable install is never compiled, but Hatchling does not tell `dependencies` which kind it builds."""
    return [each for each in hatchling.build.get_requires_for_build_editable(config_settings) if each != MYPY]


class CompileCore(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [MYPY] if self.compiles else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = TemporaryDirectory()
        if version == "editable":
            return
        if not self.compiles:
            self.app.display_warning("gpufleet is being built uncompiled, so replays will be slower.")
            return
        with contextlib.chdir(self._scratch.name):
            for path in build(generate_c()):
                build_data["force_include"][str(path.resolve())] = path.relative_to("lib").as_posix()
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    @cached_property
    def compiles(self) -> bool:
        match os.environ.get("GPUFLEET_COMPILE", ""):
            case "":
                return can_build_extensions()
            case "0" | "1" as asked:
                return asked == "1"
            case other:
                raise SystemExit(f"GPUFLEET_COMPILE must be 0 or 1, not {other!r}.")


def can_build_extensions() -> bool:
    """Whether there are a C compiler that works and Python's headers. mypyc needs CPython, and the core its GIL."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return False
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("probe.c").write_text("#include <Python.h>\nPyMODINIT_FUNC PyInit_probe(void) { return NULL; }\n")
        try:
            build([Extension("probe", ["probe.c"])])
        except (BaseError, CCompilerError):
            return False
    return True


def generate_c() -> list[Extension]:
    """From a copy of the source in the working directory, so that no compiled file can shadow a later edit."""
    from mypyc.build import mypycify

    shutil.copytree(ROOT / "src/gpufleet", "gpufleet", ignore=shutil.ignore_patterns("__pycache__"))
    Path("gpufleet/__init__.py").write_text("")  # or mypy would read every package above the core
    level = os.environ.get("MYPYC_OPT_LEVEL", "2")
    extensions = mypycify(
        [*MYPY_OPTIONS, *compiled_files()], opt_level=level, debug_level="0", group_name="gpufleet.core"
    )
    for extension in extensions if os.name == "posix" else ():
        extension.extra_compile_args = [*extension.extra_compile_args, *GCC_OPTIONS]
    return extensions


def compiled_files() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    modules = project["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]["modules"]
    return [f"gpufleet/{module.replace('.', '/')}.py" for module in modules]


def build(extensions: list[Extension]) -> list[Path]:
    """Run the C compiler. The files that it makes are under `lib`."""
    distribution = Distribution({"ext_modules": extensions})
    command = distribution.get_command_obj("build_ext")
    command.build_lib, command.parallel = "lib", True
    distribution.run_command("build_ext")
    return [Path(each) for each in command.get_outputs()]


def check() -> None:
    """A warning fails too, since it says that compiled code would behave differently."""
    said = io.StringIO()
    try:
        with TemporaryDirectory() as scratch, contextlib.chdir(scratch), contextlib.redirect_stdout(said):
            generate_c()
    finally:
        print(said.getvalue(), end="")
    sys.exit("warning:" in said.getvalue())


if __name__ == "__main__":
    check()
