"""JSON and YAML that a program wrote, such as what `kubectl get` prints."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import yaml

from gpufleet.formats.limits import DEEPEST, MOST_ROWS, MOST_YAML_BYTES, MOST_YAML_VALUES
from gpufleet.model.errors import InputError

ResultT = TypeVar("ResultT")

_SPACE = re.compile(r"\s*")
_JSON = re.compile(rb"\s*(\{|\[\s*[\[\]{])")
_KUBECTL_YAML = re.compile(rb"^apiVersion: +\S", re.MULTILINE)


class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """Leaves every value but null as text. A cluster's objects run to megabytes, which libyaml reads far faster."""


_Loader.add_implicit_resolver("null", re.compile(r"(null|~|)$"), ["n", "~", ""])
_Loader.add_constructor("null", lambda loader, node: None)


def looks_like_objects(content: bytes) -> bool:
    return bool(_JSON.match(content) or _KUBECTL_YAML.search(content, 0, 1000))


def read_objects(path: Path, text: str) -> list[Any]:
    """Every document, as outputs may have been appended to one file. Numbers stay text."""
    try:
        return list(_json(path, text)) if text.lstrip().startswith(("{", "[")) else _yaml(path, text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). Save it again.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: this is not valid YAML ({error.problem}). Save it again.") from None
    except yaml.YAMLError:
        raise InputError(f"{path}: this is neither JSON nor YAML that can be read. Save it again.") from None
    except RecursionError:
        raise too_deep(path) from None


def parse_timestamp(text: str) -> float:
    """Seconds since 1970."""
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError(f"'{text:.40}' has no zone. Write a time such as 2026-09-30T14:05:00Z.")
    return moment.timestamp()


def too_deep(path: Path) -> InputError:
    return InputError(f"{path}: it nests more than {DEEPEST} levels deep. Check that it is the right file.")


def check_yaml_size(path: Path, text: str, most_values: float = math.inf) -> None:
    """Measures YAML as it would be with its aliases written out, without building any of it."""
    too_long = InputError(f"{path}: YAML can have at most {MOST_YAML_BYTES // 2**20} MiB. Shorten it, or export JSON.")
    if len(text) > MOST_YAML_BYTES:
        raise too_long
    values = characters = aliased = 0
    opened: list[tuple[str | None, int, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}
    with suppress(yaml.YAMLError):  # the loader that follows reports it
        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = 1, len(event.value)
                values, characters = values + 1, characters + len(event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values, characters))
                values += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, values_before, characters_before = opened.pop()
                anchors[anchor] = values - values_before, characters - characters_before
            elif isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _, _ in opened):  # it contains itself
                    raise too_deep(path)
                its_values, its_characters = anchors.get(event.anchor, (0, 0))
                values, aliased, characters = values + its_values, aliased + its_values, characters + its_characters
            if len(opened) > DEEPEST:  # libyaml's loader would overflow the stack
                raise too_deep(path)
            if characters > MOST_YAML_BYTES:
                raise too_long
            if values > most_values or aliased > MOST_YAML_VALUES:
                raise InputError(f"{path}: the file expands to over {MOST_YAML_VALUES:,} values. Use fewer aliases.")


def _json(path: Path, text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        document, position = decoder.raw_decode(text, space.end())
        yield document


def _yaml(path: Path, text: str) -> list[Any]:
    check_yaml_size(path, text)
    return list(yaml.load_all(text, _Loader))


def items_of(documents: Sequence[Any], key: str = "items") -> list[Any]:
    """What the documents list, whether each is an array, an object with one under `key`, or a single item."""
    lists = (each.get(key, each) if isinstance(each, dict) else each for each in documents if each)
    return list(chain.from_iterable(each if isinstance(each, list) else [each] for each in lists if each is not None))


def read_each(path: Path, items: Sequence[Any], what: str, read: Callable[[Any], ResultT]) -> list[ResultT]:
    """`read` may take for granted that an item has the shape that its program gives it."""
    if len(items) > MOST_ROWS:
        raise InputError(f"{path}: a list can have at most {MOST_ROWS:,} items. Export a part of it.")
    results = []
    for number, item in enumerate(items, 1):
        try:
            results.append(read(item))
        except ValueError as advice:
            raise InputError(f"{path}, item {number}: {advice!s:.300}") from None
        except (TypeError, AttributeError, LookupError, OverflowError) as error:
            raise InputError(f"{path}, item {number}: this is not {what} ({error!r:.80}). Export it again.") from None
    return results
