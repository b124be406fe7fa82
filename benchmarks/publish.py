"""Copies the figures from the output of `make bench` into the docs: python -m benchmarks.publish LOG."""

import re
import sys
from pathlib import Path

from benchmarks.output import MET, MISSED

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS / "results.md", *sorted(DOCS.glob("results/*.md"))]
BLOCK = re.compile(r"^<!-- bench (\S+) -->\n.*?^<!-- end -->$", re.M | re.S)

_SECTION = re.compile(r"^## (\S+)\n((?:(?!^## ).)*?)^Section \1 took", re.M | re.S)
_MOST_MET_SHOWN = 4


def publish(log, pages=PAGES):
    """A section that failed, was skipped or is not in the log keeps the figures that it has. Returns those."""
    found = {name: output for name, output in _SECTION.findall(log) if not re.search("^Skipped", output, re.M)}
    kept = []

    def filled(block):
        if (name := block[1]) not in found:
            kept.append(name)
            return block[0]
        return f"<!-- bench {name} -->\n\n{_as_markdown(found[name])}\n\n<!-- end -->"

    for page in pages:
        page.write_text(BLOCK.sub(filled, page.read_text()))
    return kept


def _as_markdown(output):
    """The tables, and then a list of every missed target, and of those that are met if they are few."""
    lines = output.splitlines()
    missed, met = ([line for line in lines if line.startswith(word)] for word in (MISSED, MET))
    targets = [f"- **{line}**" for line in missed]
    if len(met) <= _MOST_MET_SHOWN:
        targets += [f"- {line}" for line in met]
    else:
        targets.append(f"- The {'other ' * bool(missed)}{len(met)} targets are met.")
    body = "\n".join(_paragraph(line) for line in lines if line not in (*missed, *met))
    return re.sub(r"\n{3,}", "\n\n", body + "\n\n" + "\n".join(targets)).strip()


def _paragraph(line):
    if line.startswith("### "):
        return f"*{line.removeprefix('### ')}*"
    return line if line.startswith("|") else f"\n{line}\n"


if __name__ == "__main__":
    if kept := publish(Path(sys.argv[1]).read_text()):
        sys.exit(f"These sections keep their earlier figures: {', '.join(kept)}")
