"""Copies the figures from the output of `make bench` into the docs."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.output import MET, MISSED

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS / "results.md", *sorted(DOCS.glob("results/*.md"))]
BLOCK = re.compile(r"^<!-- bench (\S+) -->\n(?:(?!^<!-- bench ).)*?^<!-- end -->$", re.M | re.S)

_COMPILED = re.compile(r"^Python .* cores, compiled$", re.M)
_BEGUN = re.compile(r"^## (\S+)$", re.M)
_FINISHED = re.compile(r"^## (\S+)\n((?:(?!^## ).)*?)^Section \1 took", re.M | re.S)
_MOST_MET_SHOWN = 4


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("log", type=argparse.FileType())
    with parser.parse_args().log as file:
        log = file.read()
    if not _COMPILED.search(log):
        parser.error("this is not the output of `make bench`, which runs the compiled build")
    if unfinished := publish(log, PAGES):
        sys.exit(f"These sections did not finish, and keep their earlier figures: {', '.join(unfinished)}")


def publish(log, pages):
    """Only a section that finished replaces its figures. Returns those that failed, were skipped or were cut off."""
    found = dict(_FINISHED.findall(log))

    def filled(block):
        if (name := block[1]) not in found:
            return block[0]
        return f"<!-- bench {name} -->\n\n{_as_markdown(found[name])}\n\n<!-- end -->"

    for page in pages:
        page.write_text(BLOCK.sub(filled, page.read_text()))
    return [name for name in _BEGUN.findall(log) if name not in found]


def _as_markdown(output):
    """The tables, and then every target. Those that are met are folded away if they are many."""
    lines = output.splitlines()
    missed, met = ([line for line in lines if line.startswith(word)] for word in (MISSED, MET))
    targets = [f"- **{line}**" for line in missed]
    listed = [f"- {line}" for line in met]
    if len(met) > _MOST_MET_SHOWN:
        summary = f"The {'other ' * bool(missed)}{len(met)} targets are met."
        listed = ["", f"<details><summary>{summary}</summary>", "", *listed, "", "</details>"]
    body = "\n".join(_paragraph(line) for line in lines if line not in (*missed, *met))
    return re.sub(r"\n{3,}", "\n\n", "\n".join([body, "", *targets, *listed])).strip()


def _paragraph(line):
    if line.startswith("### "):
        return f"*{line.removeprefix('### ')}*"
    return line if line.startswith("|") else f"\n{line}\n"


if __name__ == "__main__":
    main()
