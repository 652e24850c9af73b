"""Reads and validates the table of device and link speeds, devices.toml or the user's own."""

from __future__ import annotations

import dataclasses
import difflib
import json
import sys
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_BUILT_IN = Path(__file__).with_name("devices.toml")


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
    efficiency: float = 0.7
    gpu: bool = True

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


_FIELDS = {field.name: field for field in dataclasses.fields(Hardware) if field.name != "name"}
_REQUIRED = [name for name, field in _FIELDS.items() if field.default is dataclasses.MISSING]


def find_hardware(name: str, own_table: Path | None = None) -> Hardware:
    """The entry for `name`, in any letter case. Values in `own_table` replace the built-in ones."""
    entries = _read(_BUILT_IN)
    for key, values in ({} if own_table is None else _read(own_table)).items():
        entries[key] = entries.get(key, {}) | values
        if missing := [field for field in _REQUIRED if field not in entries[key]]:
            raise PlanError(f"{own_table}: the new device [{key}] lacks {', '.join(missing)}.")
    if name.lower() not in entries:
        raise PlanError(
            f"there is no device {name!r}. Choose from {', '.join(entries)}, or describe it in a "
            "file and pass --devices FILE."
        )
    return Hardware(name=name.lower(), **entries[name.lower()])


def _read(path: Path) -> dict[str, dict[str, Any]]:
    try:
        content = path.read_bytes()
        tables = tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise PlanError(f"cannot read {path}: save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise PlanError(f"{path} is not valid TOML: {error}.") from None
    if not tables:
        raise PlanError(f"{path} describes no device. Start each with a line such as [h100].")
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
    if key == "gpu":
        return None if isinstance(value, bool) else f"gpu must be true or false, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return f"{key} must be a number, without quotes or a unit, not {value!r}"
    if key == "efficiency":
        return None if 0 < value <= 1 else f"efficiency must be above 0 and at most 1, not {value}"
    if key.endswith("_latency_us"):
        return None if 0 <= value < sys.maxsize else f"{key} must be 0 or more, not {value}"
    return None if 0 < value < sys.maxsize else f"{key} must be finite and above 0, not {value}"


def _suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Write {close[0]}" if close else f"The keys are {', '.join(known)}"
