"""Saving and loading on a fake rank, which writes no file and reads no tensor's data."""

from __future__ import annotations

import json
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from distrt._backends.meta.listening import note_guess
from distrt.checkpoint._index import INDEX_NAME
from distrt.checkpoint._safetensors import Entry, Header
from distrt.checkpoint._values import decode

#: The plain values at the top of each checkpoint that would have been saved.
_folders: dict[Path, dict[Any, Any]] = {}
_files: dict[Path, Header] = {}


def save_folder(folder: Path, state: Mapping[Any, Any]) -> None:
    plain = bool | int | float | str
    _folders[folder.resolve()] = {k: v for k, v in state.items() if isinstance(v, plain)}


def folder_exists(folder: Path) -> bool:
    """A plan starts afresh, since a checkpoint on the disk may be that of a run's last step."""
    is_saved = folder.resolve() in _folders
    if not is_saved and (folder / INDEX_NAME).exists():
        note_guess(f"checkpoint.exists gets False for {folder}, so that the plan starts afresh.")
    return is_saved


def load_folder(folder: Path, state: MutableMapping[Any, Any]) -> bool:
    """Returns False if there is a real checkpoint to take the shapes and plain values from."""
    if folder.resolve() in _folders:
        state.update(_folders[folder.resolve()])
    elif (folder / INDEX_NAME).exists():
        return False
    else:
        note_guess(f"checkpoint.load finds nothing in {folder}, and leaves the state as it is.")
    return True


def save_file(path: Path, tree: Any, entries: list[Entry], ties: Mapping[str, str]) -> None:
    by_name = {entry.name: entry for entry in entries}
    by_name |= {name: by_name[first] for name, first in ties.items()}
    _files[path.resolve()] = Header(decode(json.loads(json.dumps(tree)), by_name), by_name)


def saved_header(path: Path) -> Header | None:
    return _files.get(path.resolve()) if _files else None
