"""Keeps the script's saves, renames and removals away from the user's checkpoints.

What the script saves goes into a scratch folder. Scripts then often rename what they have saved, or
remove an older checkpoint, so the standard functions for that must act in the scratch folder too.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrt.checkpoint._folder import has_index
from distrt.checkpoint._safetensors import is_our_file
from distrt.checkpoint._storage import ScratchStorage, use_storage


def redirect_saves(scratch: Path) -> None:
    """`pathlib` and `shutil.move` call the functions that this replaces."""
    storage = ScratchStorage(scratch)
    use_storage(storage)
    unlink, rmtree = os.unlink, shutil.rmtree

    def is_redirected(name: object) -> bool:
        """Whether `name` is something that distrt has saved, in this run or before it."""
        if not isinstance(name, str | Path):
            return False
        path = Path(name)
        if path.is_relative_to(scratch) or path.is_symlink():
            return False
        if storage.destination(path).exists():
            return True
        return os.access(path, os.R_OK) and (has_index if path.is_dir() else is_our_file)(path)

    def remove(original: Callable[..., None], path: Any, *args: Any, **options: Any) -> None:
        if options.get("dir_fd") is not None or not is_redirected(path):
            original(path, *args, **options)
        elif (saved := storage.destination(Path(path))).exists():
            original(saved, *args, **options)

    def rename(original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        if options or not is_redirected(src):
            original(src, dst, **options)
        elif (saved := storage.destination(Path(src))).exists():
            target = storage.destination(Path(dst))
            # The script cannot see a folder that it has saved there, so it has not removed that.
            rmtree(target, ignore_errors=True)
            original(saved, target)
            # The `tempfile` module leaves an empty file or folder under the name that it gives.
            with contextlib.suppress(OSError):
                if os.path.isdir(src):
                    os.rmdir(src)
                elif not os.path.getsize(src):
                    unlink(src)

    for module, name, replacement in (
        (os, "rename", rename),
        (os, "replace", rename),
        (os, "remove", remove),
        (os, "unlink", remove),
        (shutil, "rmtree", remove),
    ):
        setattr(module, name, functools.partial(replacement, getattr(module, name)))
