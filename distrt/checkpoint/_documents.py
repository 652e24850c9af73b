"""Versioned, checksummed JSON documents, and validators for the values read from them."""

from __future__ import annotations

import contextlib
import json
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import xxhash

from distrt._layout.dtypes import DType

VERSION = 1
#: NumPy's limit.
_MOST_DIMENSIONS = 64
#: What follows `document_prefix`. A newer version may go on differently after its number.
_FIRST_LINE = re.compile(rb'"version": (\d{1,18})(?:, "checksum": "([0-9a-f]{16})",\n)?')

T = TypeVar("T")


class FormatError(Exception):
    """What is wrong with a file. `file_errors` turns it into the error that users see."""


class NewerVersionError(FormatError):
    pass


@contextlib.contextmanager
def file_errors(op: str, path: object) -> Iterator[None]:
    """Add the call's name and the path to any FormatError or OSError that the block raises."""
    try:
        yield
    except FormatError as error:
        raise RuntimeError(f"{op}: cannot use {path}: {error}.") from None
    except OSError as error:
        if str(error.strerror).startswith(f"{op}: "):
            raise
        raise OSError(error.errno, f"{op}: {error.strerror or error}", str(path)) from None


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def document_prefix(kind: str) -> str:
    """How a document of this format starts, in every version."""
    return f'{{"format": "{kind}", '


def encode_document(kind: str, members: Mapping[str, Any]) -> str:
    """One JSON object, whose first line has the format, the version and the rest's checksum."""
    lines = [
        f'"{name}": {json.dumps(value, separators=(",", ":"), allow_nan=False)}'
        for name, value in members.items()
    ]
    rest = ",\n".join(lines) + "}\n"
    first_line = f'"version": {VERSION}, "checksum": "{checksum(rest.encode())}",\n'
    return document_prefix(kind) + first_line + rest


def decode_document(kind: str, text: bytes) -> dict[str, Any]:
    """Check the first line and the checksum, so that damage costs no parsing, and then parse."""
    prefix = document_prefix(kind).encode()
    require(text.startswith(prefix), f'its "format" is not "{kind}"')
    first_line = _FIRST_LINE.match(text, len(prefix))
    if first_line is None:
        raise FormatError("its first line is cut short or damaged")
    version = int(first_line[1])
    if version > VERSION:
        raise NewerVersionError(
            f"it has format version {version}, which is newer than this distrt's {VERSION}. "
            "Upgrade distrt"
        )
    require(version > 0, "there is no format version 0")
    is_intact = first_line[2] == checksum(memoryview(text)[first_line.end() :]).encode()
    require(is_intact, "its checksum is wrong, so it has been altered")
    return parse(text)


def parse(text: bytes) -> dict[str, Any]:
    try:
        return expect(json.loads(text.decode()), dict, "its JSON")
    except RecursionError:
        raise FormatError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"its JSON is cut short or damaged ({error})") from None


def require(condition: object, problem: str) -> None:
    if not condition:
        raise FormatError(problem)


def expect(value: object, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise FormatError(f"{what} must be of type {kind.__name__}, not {reprlib.repr(value)}")
    return value


def row(value: object, length: int, what: str) -> list[Any]:
    items = expect(value, list, what)
    require(len(items) == length, f"{what} must have {length} items, not {len(items)}")
    return items


def count(value: object, what: str, below: int = 2**63) -> int:
    if type(value) is not int or not 0 <= value < below:
        raise FormatError(f"{what} must be from 0 to {below - 1}, not {reprlib.repr(value)}")
    return value


def shape_of(value: object, dtype: DType, name: str) -> tuple[int, ...]:
    what = f"the shape of {name!r}"
    sizes = expect(value, list, what)
    require(len(sizes) <= _MOST_DIMENSIONS, f"{what} has {len(sizes)} dimensions")
    shape = tuple(count(size, f"a size in {what}") for size in sizes)
    fits = math.prod(filter(None, shape)) * dtype.itemsize < 2**63
    require(fits, f"{what}, {shape}, is too large for any array")
    return shape
