"""Reads and validates the table of device and link speeds, devices.toml or the user's own."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import json
import os
import re
import sys
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("devices.toml")

#: The keys and values of each device, by its name in lower case.
Entries = dict[str, dict[str, Any]]


class PlanError(Exception):
    """A plan cannot be made. The message is shown to the user."""


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One entry of the table. docs/planning.md describes the fields."""

    name: str
    memory_gib: float
    float32_tflops: float
    memory_gb_per_s: float
    inside_node_gb_per_s: float
    between_nodes_gb_per_s: float
    #: None stands for the speed of float32.
    half_tflops: float | None = None
    tf32_tflops: float | None = None
    float64_tflops: float | None = None
    inside_node_latency_us: float = 5
    between_nodes_latency_us: float = 10
    kernel_latency_us: float = 3
    dispatch_us: float = 0
    #: None stands for products that read their operands while they compute.
    packing_gb_per_s: float | None = None
    efficiency: float = 0.7
    attention_efficiency: float = 1
    grouped_mm_efficiency: float = 1
    gpu: bool = True
    gpus_per_node: int = 8
    default: bool = False

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


_FIELDS = {field.name: field for field in dataclasses.fields(Hardware) if field.name != "name"}
_REQUIRED = [name for name, field in _FIELDS.items() if field.default is dataclasses.MISSING]


def find_hardware(name: str | None, own_table: Path | None = None) -> Hardware:
    """The entry for `name`, in any letter case. Values in `own_table` replace the built-in ones.

    `own_table` defaults to the file that DISTRT_DEVICES names. Without a `name`, the result is the
    table's default GPU, or else its default CPU, or else the h100.
    """
    table = _table(own_table)
    if name is None:
        name = (_defaults(table, gpu=True) or _defaults(table, gpu=False) or ["h100"])[-1]
    if name.lower() not in table:
        raise PlanError(
            f"there is no device {name!r}. Choose from {', '.join(table)}, or describe it in a "
            "file and pass --devices FILE."
        )
    return table[name.lower()]


def hardware_for(
    device_type: str, gpu_name: str | None = None, own_table: Path | None = None
) -> Hardware:
    """The entry that best describes a real job's "cpu" or "cuda" device.

    That is the default of this kind in `own_table`, such as `distrt doctor` measures. Without one
    it is the entry that `gpu_name` names, or else the h100 or the cpu.
    """
    table = _table(own_table)
    if device_type == "cpu":
        return table[(_defaults(table, gpu=False) or ["cpu"])[-1]]
    defaults = _defaults(table, gpu=True)
    named = _named_in(gpu_name or "", defaults or [name for name in table if table[name].gpu])
    return table[named or (defaults or ["h100"])[-1]]


def entry_name(gpu_name: str) -> str:
    """The name for a GPU's entry: a built-in one if that fits, or else one made from its own."""
    return _named_in(gpu_name, read_entries(BUILT_IN)) or "-".join(_words(gpu_name))


def _defaults(table: dict[str, Hardware], gpu: bool) -> list[str]:
    return [name for name, each in table.items() if each.default and each.gpu == gpu]


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _named_in(gpu_name: str, names: Collection[str]) -> str | None:
    """The longest of `names` whose words are all in `gpu_name`. "rtx4090" is in "RTX 4090"."""
    words = _words(gpu_name)
    known = {*words, *map("".join, itertools.pairwise(words))}
    return max((name for name in names if known.issuperset(_words(name))), key=len, default=None)


def _table(own_table: Path | None) -> dict[str, Hardware]:
    """The built-in devices, and after them those of the user's file, in its order."""
    if own_table is None and (named := os.environ.get("DISTRT_DEVICES")):
        own_table = Path(named)
        if not own_table.exists():
            raise PlanError(
                f"DISTRT_DEVICES names {named}, which does not exist. Unset it, or write the file "
                "with `distrt doctor --devices`."
            )
    entries = read_entries(BUILT_IN)
    for name, values in ({} if own_table is None else read_entries(own_table)).items():
        entries[name] = entries.pop(name, {}) | values
        if missing := [field for field in _REQUIRED if field not in entries[name]]:
            raise PlanError(f"{own_table}: the new device [{name}] lacks {', '.join(missing)}.")
    return {name: Hardware(name=name, **values) for name, values in entries.items()}


def read_entries(path: Path) -> Entries:
    if not (entries := parse_entries(path, read_text(path))):
        raise PlanError(f"{path} describes no device. Start each with a line such as [h100].")
    return entries


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise PlanError(f"cannot read {path}: save it as UTF-8.") from None


def parse_entries(path: Path, text: str) -> Entries:
    """The checked entries in `text`. Errors name `path` as its source."""
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PlanError(f"{path} is not valid TOML: {error}.") from None
    entries = {}
    for name, values in tables.items():
        if not isinstance(values, dict):
            raise PlanError(f"{path}: {name} must come under a device's heading, such as [h100].")
        if name.lower() in entries:
            raise PlanError(f"{path}: [{name}] appears twice, in different letter cases.")
        for key, value in values.items():
            if problem := _problem(key, value):
                raise PlanError(f"{path}: in [{name}], {problem}.")
        entries[name.lower()] = values
    return entries


def _problem(key: str, value: object) -> str | None:
    if key not in _FIELDS:
        return f"{key} is unknown. {_suggestion(key, _FIELDS)}"
    if key in ("gpu", "default"):
        return None if isinstance(value, bool) else f"{key} must be true or false, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return f"{key} must be a number, without quotes or a unit, not {value!r}"
    if key == "gpus_per_node" and not isinstance(value, int):
        return f"{key} must be a whole number, not {value}"
    if key.endswith("efficiency"):
        return None if 0 < value <= 1 else f"{key} must be above 0 and at most 1, not {value}"
    if key.endswith("_us"):
        return None if 0 <= value < sys.maxsize else f"{key} must be 0 or more, not {value}"
    return None if 0 < value < sys.maxsize else f"{key} must be finite and above 0, not {value}"


def _suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Write {close[0]}" if close else f"The keys are {', '.join(known)}"
