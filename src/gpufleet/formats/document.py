"""YAML files checked against a Pydantic model, with errors that name the line."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar, get_args

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from gpufleet.formats.files import decode, read_bytes
from gpufleet.formats.hosts import HostCounter, expand_hosts
from gpufleet.formats.limits import DEEPEST, MOST_YAML_VALUES
from gpufleet.formats.objects import check_yaml_size, too_deep
from gpufleet.formats.quantities import parse_bytes
from gpufleet.model.errors import InputError, suggest

Where = tuple[str | int, ...]

_NO_COLON = (
    "this is read as a key with no value. Between braces a comma ends a value, and a colon needs a space after it. "
    "Write numbers as 5000 or 2.5, and put other text that has a comma in quotes."
)


def _expand(names: object) -> object:
    return expand_hosts(names) if isinstance(names, str) else names


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_expand)]
Cpus = Annotated[float, Field(gt=0, lt=1e9)]
Memory = Annotated[float, BeforeValidator(lambda size: parse_bytes(str(size))), Field(gt=0, lt=2**60)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


SectionT = TypeVar("SectionT", bound=Section)


@dataclass
class Document:
    """Every scalar of `content` is text, so that `007`, `6214e9` and `no` mean what the model says they do."""

    path: Path
    content: Any
    lines: dict[Where, int]
    hosts: HostCounter = field(default_factory=HostCounter, init=False)

    def fail(self, where: Where, message: str) -> NoReturn:
        line = next(self.lines[where[:depth]] for depth in range(len(where), -1, -1) if where[:depth] in self.lines)
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in where).lstrip(".")
        raise InputError(f"{self.path}, line {line}: {key + ': ' if key else ''}{message}")

    def as_model(self, model: type[SectionT], version: int) -> SectionT:
        if isinstance(self.content, dict) and self.content.get("version", str(version)) != str(version):
            self.fail(("version",), f"this gpufleet reads version {version}. Correct it, or upgrade gpufleet.")
        try:
            return model.model_validate(self.content)
        except ValidationError as invalid:
            # A misspelt key is also a missing one, and the misspelling is the one to report.
            error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
            self.fail(error["loc"], _advice(model, error))

    def section(self, model: type[SectionT], content: Mapping[str, Any], where: Where) -> SectionT:
        """Keys that are at `where`, and were left unchecked in the whole."""
        return _Part(self.path, dict(content), {}, self, where).as_model(model, 1)


@dataclass
class _Part(Document):
    """Part of a document, whose faults are placed in the whole."""

    whole: Document
    at: Where

    def fail(self, where: Where, message: str) -> NoReturn:
        self.whole.fail((*self.at, *where), message)


def _advice(model: type[Section], error: ErrorDetails) -> str:
    where = error["loc"]
    if error["type"] == "extra_forbidden":
        return f"unknown key. {suggest(str(where[-1]), _section_at(model, where[:-1]).model_fields)}"
    if error["type"] == "missing":
        return "this key is required. Add it."
    if error["type"] == "model_type":
        return f"expected keys with values: {', '.join(_section_at(model, where).model_fields)}."
    return f"cannot be {error['input']!r:.60}. {error['msg'].removeprefix('Value error, ').removesuffix('.')}."


def read_document(path: Path) -> Document:
    return document_in(path, decode(read_bytes(path), path))


def document_in(path: Path, text: str) -> Document:
    text = re.sub(r"(?<![^:,\s-])\xa0", " ", text)  # text copied from a web page has no-break spaces between tokens
    check_yaml_size(path, text, MOST_YAML_VALUES)
    document = Document(path, None, {(): 1})
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        document.content = root and _plain(root, (), document)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}. Check the indentation, quotes and brackets.") from None
    except RecursionError:
        raise too_deep(path) from None
    except yaml.YAMLError:
        raise InputError(f"{path}: this is not YAML that can be read. Check that it is the right file.") from None
    return document


def _plain(node: yaml.Node, where: Where, document: Document) -> Any:
    if len(where) > DEEPEST:
        raise too_deep(document.path)
    document.lines.setdefault(where, node.start_mark.line + 1)
    if len(document.lines) > MOST_YAML_VALUES:
        document.fail((), f"the file expands to over {MOST_YAML_VALUES:,} values. Use fewer aliases.")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*where, index), document) for index, item in enumerate(node.value)]
    if not isinstance(node, yaml.MappingNode):
        if "[" in node.value and (advice := document.hosts.add(node.value)):
            document.fail(where, advice)
        return None if node.tag.endswith(":null") else node.value.strip()
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key, value in node.value:
        name = str(key.value)
        document.lines[*where, name] = key.start_mark.line + 1
        if name in own:
            document.fail((*where, name), "this key appears twice. Remove one.")
        if node.flow_style and _lacks_colon(key, value):
            document.fail((*where, name), _NO_COLON)
        content = _plain(value, (*where, name), document)
        if name != "<<":
            own[name] = content
            continue
        for parent in content if isinstance(content, list) else [content]:
            if not isinstance(parent, dict):
                document.fail((*where, name), "only keys with values can be merged.")
            merged = parent | merged
    return {name: value for name, value in (merged | own).items() if value is not None}


def _lacks_colon(key: yaml.Node, value: yaml.Node) -> bool:
    """YAML reads `{quota: 1,000}` as a quota of 1 and an empty key `000`, and `{limit:8}` as one empty key."""
    between = (key.end_mark.buffer or "")[key.end_mark.pointer : value.start_mark.pointer]
    return value.tag.endswith(":null") and ":" not in between


def _section_at(model: type[Section], where: Where) -> type[Section]:
    for part in where:
        if isinstance(part, str) and part in model.model_fields:
            hint = model.model_fields[part].annotation
            inner = (arg for arg in (hint, *get_args(hint)) if isinstance(arg, type) and issubclass(arg, Section))
            model = next(inner, model)
    return model
