"""The CEL selectors of DRA, with Kubernetes' functions for quantities and versions. It is slow to import."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import celpy
from celpy.celparser import CELParseError
from celpy.celtypes import BoolType, DoubleType, IntType, ListType, MapType, StringType
from celpy.evaluation import CELEvalError

from gpufleet.translate.kubernetes.devices.model import Device
from gpufleet.translate.kubernetes.objects import QUANTITY, Object, parse_quantity

_SEMVER = re.compile(r"(0|[1-9]\d*)\.(0|[1-9]\d*)\.(0|[1-9]\d*)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")
_READS_UNNAMED_FIELDS = re.compile(r"\b(all|exists|exists_one|map|filter|size)\s*\(|[+{\\]")
_TESTS_FOR_A_KEY = re.compile(r"\bin\b|\[\?")
_TOKEN = re.compile(r"""cel\.bind\(|\.\?\w+|\[\?|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.""", re.DOTALL)


def selects(expression: str, device: Device) -> bool:
    """`ValueError` says that the expression cannot be evaluated, which for Kubernetes is no mere mismatch.

    Only the fields that it names are passed on, so that devices which differ in others share one evaluation.
    """
    everything = _READS_UNNAMED_FIELDS.search(expression)
    attributes, capacity = (
        {name: value for name, value in fields.items() if everything or _is_named(name, expression)}
        for fields in (device.attributes, device.capacity)
    )
    return _evaluate(expression, device.id.driver, device.shareable, json.dumps([attributes, capacity]))


def _is_named(name: str, expression: str) -> bool:
    domain, _, short = name.rpartition("/")
    return short in expression or (_TESTS_FOR_A_KEY.search(expression) is not None and domain in expression)


@lru_cache(maxsize=2**16)
def _evaluate(expression: str, driver: str, shareable: bool, fields: str) -> bool:
    attributes, capacity = json.loads(fields)
    device: dict[Any, Any] = {
        "driver": StringType(driver),
        "allowMultipleAllocations": BoolType(shareable),
        "attributes": _by_domain(driver, attributes, _attribute),
        "capacity": _by_domain(driver, capacity, lambda each: _quantity(each["value"])),
    }
    try:
        result = _program(expression).evaluate({"device": MapType({StringType(k): v for k, v in device.items()})})
    except CELParseError:
        raise ValueError(f"gpufleet does not implement the syntax of the selector {expression:.200}") from None
    except CELEvalError as error:
        cause = str(error.args[0]).partition(" (in activation")[0]
        raise ValueError(f"the selector {expression:.200} fails on a device of {driver}: {cause:.100}") from None
    if not isinstance(result, BoolType | bool):
        raise ValueError(f"the selector {expression:.200} is neither true nor false for a device of {driver}")
    return bool(result)


@lru_cache(maxsize=1024)
def _program(expression: str) -> celpy.Runner:
    environment = celpy.Environment()
    return environment.program(environment.compile(_in_plain_syntax(expression)), _FUNCTIONS)


def _in_plain_syntax(expression: str) -> str:
    """The library lacks `.?name`, `[?key]` and `cel.bind(name, value, body)`, which is `[value].map(name, body)[0]`."""
    brackets: list[tuple[str, list[str]]] = [("", [""])]  # the open ones, with their arguments so far
    for token in _TOKEN.findall(expression):
        if token in ("cel.bind(", "(", "[", "[?", "{"):
            brackets.append((token, [""]))
        elif token.startswith(".?"):
            brackets[-1][1][-1] += f'.optionalField("{token[2:]}")'
        elif token == ",":
            brackets[-1][1].append("")
        elif token in (")", "]", "}") and len(brackets) > 1:
            opening, parts = brackets.pop()
            if opening == "cel.bind(" and len(parts) == 3:
                brackets[-1][1][-1] += f"[{parts[1]}].map({parts[0]},{parts[2]})[0]"
            elif opening == "[?":
                brackets[-1][1][-1] += f".optionalField({','.join(parts)})"
            else:
                brackets[-1][1][-1] += opening + ",".join(parts) + token
        else:
            brackets[-1][1][-1] += token
    return "".join(opening + ",".join(parts) for opening, parts in brackets)


class _Domains(MapType):
    """A domain in which a device has no fields is empty, and no error."""

    def __missing__(self, domain: object) -> MapType:
        return MapType()


def _by_domain(driver: str, fields: Mapping[str, Object], convert: Callable[[Object], Any]) -> MapType:
    domains: Any = _Domains()
    for name, value in fields.items():
        domain, _, short = name.rpartition("/")
        domains.setdefault(StringType(domain or driver), MapType())[StringType(short)] = convert(value)
    return _Domains(domains)


def _attribute(value: Object) -> Any:
    kinds: dict[str, Any] = {"int": IntType, "bool": BoolType, "string": StringType, "version": _semver}
    ((kind, content),) = value.items()
    return kinds[kind](content) if kind in kinds else ListType(map(kinds[kind.removesuffix("s")], content))


@dataclass(frozen=True, order=True)
class _Quantity:
    value: Fraction


@dataclass(frozen=True, order=True)
class _Semver:
    major: int
    minor: int
    patch: int
    is_release: bool
    prerelease: tuple[tuple[bool, int, str], ...]  # numbers come before words


@dataclass(frozen=True)
class _Optional:
    value: Any = None


def _optional_field(fields: Any, key: StringType) -> _Optional:
    fields = fields.value if isinstance(fields, _Optional) else fields
    return _Optional(fields[key] if fields is not None and key in fields else None)


def _value_of(optional: _Optional) -> Any:
    if optional.value is None:
        raise ValueError("the optional has no value")
    return optional.value


def _quantity(text: str) -> _Quantity:
    return _Quantity(parse_quantity(str(text)))


def _normalized(version: str) -> str:
    """Without a leading v or zeros, and with all three numbers."""
    if not (match := re.fullmatch(r"v?(\d+)(?:\.(\d+))?(?:\.(\d+)([-+].*)?)?", version)):
        return version
    return ".".join(str(int(number or 0)) for number in match.groups()[:3]) + (match[4] or "")


def _semver(text: str, normalize: bool = False) -> _Semver:
    text = _normalized(text) if normalize else text
    if not (match := _SEMVER.fullmatch(text)):
        raise ValueError(f"'{text:.40}' is no semantic version")
    words = match[4].split(".") if match[4] else []
    prerelease = tuple((False, int(word), "") if word.isdecimal() else (True, 0, word) for word in words)
    return _Semver(int(match[1]), int(match[2]), int(match[3]), not words, prerelease)


def _amount(operand: _Quantity | int) -> Fraction:
    return operand.value if isinstance(operand, _Quantity) else Fraction(int(operand))


def _as_integer(quantity: _Quantity) -> IntType:
    if quantity.value.denominator != 1:
        raise ValueError("the quantity is no integer")
    return IntType(int(quantity.value))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "optionalField": _optional_field,
    "hasValue": lambda optional: BoolType(optional.value is not None),
    "value": _value_of,
    "orValue": lambda optional, other: other if optional.value is None else optional.value,
    "quantity": _quantity,
    "isQuantity": lambda text: BoolType(bool(QUANTITY.fullmatch(text))),
    "sign": lambda each: IntType((each.value > 0) - (each.value < 0)),
    "isInteger": lambda each: BoolType(each.value.denominator == 1),
    "asInteger": _as_integer,
    "asApproximateFloat": lambda each: DoubleType(float(each.value)),
    "add": lambda one, other: _Quantity(one.value + _amount(other)),
    "sub": lambda one, other: _Quantity(one.value - _amount(other)),
    "semver": _semver,
    "isSemver": lambda text, normalize=False: BoolType(
        bool(_SEMVER.fullmatch(_normalized(text) if normalize else text))
    ),
    "major": lambda version: IntType(version.major),
    "minor": lambda version: IntType(version.minor),
    "patch": lambda version: IntType(version.patch),
    "compareTo": lambda one, other: IntType((one > other) - (one < other)),
    "isGreaterThan": lambda one, other: BoolType(one > other),
    "isLessThan": lambda one, other: BoolType(one < other),
    "lowerAscii": lambda text: StringType(text.lower()),
    "upperAscii": lambda text: StringType(text.upper()),
    "trim": lambda text: StringType(text.strip()),
    "indexOf": lambda text, part, start=0: IntType(text.find(part, start)),
    "substring": lambda text, start, end=None: StringType(str(text)[start:end]),
    "replace": lambda text, old, new: StringType(text.replace(old, new)),
    "split": lambda text, separator: ListType(map(StringType, text.split(separator))),
}
