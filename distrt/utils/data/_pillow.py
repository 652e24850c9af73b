"""Imports Pillow, an optional dependency, on first use, and reads image files with it."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


def pillow(op: str) -> Any:
    """The module `PIL.Image`."""
    try:
        import PIL.Image
    except ImportError:
        raise ImportError(
            f"{op}: images need Pillow. Install it with: pip install 'distrt[images]'"
        ) from None
    return PIL.Image


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def read_rgb(path: str | os.PathLike[str]) -> Image:
    """The decoded image, whatever the file's mode. Pixels are as stored: EXIF is not applied."""
    open_image = pillow("ImageFolder").open
    try:
        with open(path, "rb") as file:
            image = open_image(file)
            image.load()
            return _as_rgb(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        reason = getattr(error, "strerror", None) or str(error)
        if reason.startswith("cannot identify"):
            reason = "it is in no format that Pillow knows"
        kind = type(error) if getattr(error, "errno", None) else OSError
        raise kind(f"ImageFolder: cannot read the image {path}: {reason}") from error


def _as_rgb(image: Image) -> Image:
    if image.mode == "RGB":
        return image
    if image.mode.startswith(("I", "F")):
        # Pillow would clip at 255, which turns nearly all of a 16-bit image white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 1 << 16:
            raise ValueError(
                f"its {values.dtype} pixels have no fixed range. Pass a loader= that scales them"
            )
        image = pillow("ImageFolder").fromarray((values >> 8).astype(np.uint8))
    # RGB has no transparency, and Pillow warns if it has to drop that from a palette image itself.
    image.info.pop("transparency", None)
    return image.convert("RGB")
