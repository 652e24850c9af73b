"""Writes a measured device into the user's table, and keeps the rest of that file as it is."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from distrt._planning.devices import (
    BUILT_IN,
    PlanError,
    find_hardware,
    parse_entries,
    read_entries,
    read_text,
)
from distrt.checkpoint._files import replacing

__all__ = ["Measurement", "PlanError", "check", "save"]


class Measurement(NamedTuple):
    """What `measure` finds."""

    #: The name of the entry.
    name: str
    #: Sentences that say where and how it was measured.
    notes: list[str]
    #: For each key of the entry, its value and what that is. None stands for "not measured".
    values: dict[str, tuple[float | bool | None, str]]


def check(path: Path) -> None:
    """Raise if `path` is a bad table or cannot be written, before time is spent on measuring."""
    if path.exists() and not path.is_file():
        raise PlanError(f"cannot write {path}: it is not a regular file.")
    parse_entries(path, _text_of(path))
    folder = Path(os.path.realpath(path)).parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PlanError(f"cannot write {path}: {folder} is not a folder that you can write to.")


def save(path: Path, measured: Measurement) -> str:
    """Put the entry at the end of the file, in place of one of the same name. Returns its text."""
    text, name = _text_of(path), measured.name
    others = parse_entries(path, text)
    entry = _format(measured, others.pop(name, {}))
    # An entry ends with its last key. The comments after that belong to the next one.
    heading = rf"""^[ \t]*\[[ \t]*["']?{re.escape(name)}["']?[ \t]*\].*\n"""
    keys = r"(?:(?:[ \t\r]*(?:#.*)?\n)*[^[#\n]*=.*\n)*"
    rest = re.sub(heading + keys, "", text + "\n", flags=re.MULTILINE | re.IGNORECASE)
    if parse_entries(path, rest) != others:
        raise PlanError(f"{path}: cannot replace {name}. Put its keys under a line [{name}].")
    try:
        with replacing(path) as file:
            file.write(f"{rest.strip()}\n\n{entry}".lstrip().encode())
    except OSError as error:
        raise PlanError(f"cannot write {path}: {error.strerror}.") from None
    return entry


def _text_of(path: Path) -> str:
    return read_text(path) if path.exists() else ""


def _format(measured: Measurement, earlier: dict[str, float | bool]) -> str:
    """The entry's text. A key that was not measured keeps its `earlier` value."""
    name = measured.name
    built_in = find_hardware(name if name in read_entries(BUILT_IN) else "h100", BUILT_IN)
    rows = {key: (value, "kept from before") for key, value in earlier.items()}
    for key, (value, meaning) in measured.values.items():
        if value is not None:
            was = f" (was {json.dumps(earlier[key])})" if earlier.get(key, value) != value else ""
            rows[key] = value, meaning + was
        elif key in earlier:
            rows[key] = earlier[key], f"NOT MEASURED, kept from before: {meaning}"
        else:
            rows[key] = getattr(built_in, key), f"NOT MEASURED, assumed: {meaning}"
    lines = [f"[{name}]", *[f"# {note}" for note in measured.notes]]
    for key, (value, comment) in rows.items():
        lines.append(f"{f'{key} = {json.dumps(value)}':31}  # {comment}")
    return "\n".join(lines) + "\n"
