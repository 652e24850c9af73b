"""A dataset of images in one folder per class."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from distrt.utils.data._datasets import Dataset
from distrt.utils.data._pillow import pillow, read_rgb

_JPEG = (".jpg", ".jpeg", ".jpe", ".jfif")
_EXTENSIONS = (*_JPEG, ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif")
#: Photographs that Pillow reads only with a plug-in.
_UNREAD_EXTENSIONS = (".heic", ".heif", ".jxl")
#: Files that operating systems and archivers leave under names that do not start with a dot.
_IGNORED_NAMES = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


class ImageFolder(Dataset[tuple[Any, Any]]):
    """Pairs of an RGB image and its class's number, from files such as root/cat/any/path.jpg.

    Classes and files are in sorted order, the same on every machine. Hidden files and folders, and
    files without an image's extension, are passed over. `is_valid_file(path)` replaces the test of
    the extension, and `loader(path)` the reading, which otherwise needs the extra `images`. A class
    without images is an error unless `allow_empty`.

    >>> import pathlib, tempfile, PIL.Image
    >>> with tempfile.TemporaryDirectory() as root:
    ...     pathlib.Path(root, "cat").mkdir()
    ...     PIL.Image.new("L", (4, 2)).save(f"{root}/cat/1.PNG")
    ...     folder = flow.utils.data.ImageFolder(root, flow.utils.data.transforms.ToTensor())
    ...     image, label = folder[0]
    >>> image.shape, folder.classes[label]
    (distrt.Size([3, 2, 4]), 'cat')
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] = read_rgb,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        for name, function in ("transform", transform), ("target_transform", target_transform):
            if function is not None and not callable(function):
                raise TypeError(
                    f"ImageFolder: {name} must be callable, not a {type(function).__name__}. "
                    "Join several with transforms.Compose."
                )
        if loader is read_rgb:
            # Forked workers inherit the common formats' plug-ins.
            pillow("ImageFolder").preinit()
        self.root = os.path.expanduser(root)
        if not os.path.isdir(self.root):
            raise FileNotFoundError(f"ImageFolder: {self.root} is not a folder.")
        self.transform, self.target_transform, self.loader = transform, target_transform, loader
        self.classes, self.class_to_idx = self.find_classes(self.root)
        #: Each image's path and class number.
        self.samples = self.imgs = _samples(self.root, self.class_to_idx, is_valid_file)
        self.targets = [target for _, target in self.samples]
        found = set(self.targets)
        empty = [name for name, target in self.class_to_idx.items() if target not in found]
        if empty and not allow_empty:
            wanted = "passes is_valid_file" if is_valid_file else f"ends in {' '.join(_EXTENSIONS)}"
            raise FileNotFoundError(
                f"ImageFolder: in {self.root}, the class folders {empty} have no file that "
                f"{wanted}. Remove them, or pass allow_empty=True."
            )

    def find_classes(self, directory: str | os.PathLike[str]) -> tuple[list[str], dict[str, int]]:
        """The classes' names, and the number of each. Override it to use only some folders."""
        names = {_normalized(entry.name) for entry in _entries(directory) if entry.is_dir()}
        if not names:
            raise FileNotFoundError(
                f"ImageFolder: {directory} has no class folders. Put each image in a folder that "
                f"is named after its class, as in {os.path.join(directory, 'cat', '1.jpg')}."
            )
        classes = sorted(names)
        return classes, {name: number for number, name in enumerate(classes)}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        try:
            image = self.loader(path)
            if self.transform is not None:
                image = self.transform(image)
        except Exception as error:
            if str(path) not in str(error):
                error.add_note(f"The image was {path}")
            raise
        return image, target if self.target_transform is None else self.target_transform(target)

    def __repr__(self) -> str:
        return f"ImageFolder({self.root!r}, {len(self)} images, {len(self.classes)} classes)"


def _normalized(name: str) -> str:
    """A name in one form, whatever the locale and however the file system stores accents."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode("utf-8", "surrogateescape"))


def _entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        entries = [
            e for e in found if not e.name.startswith(".") and e.name.lower() not in _IGNORED_NAMES
        ]
    for entry in entries:
        # A broken link may be a class, and without it the other classes would get other numbers.
        if entry.is_symlink() and "." not in entry.name and not os.path.exists(entry):
            raise FileNotFoundError(f"ImageFolder: the link {entry.path} leads nowhere.")
    return entries


def _identity(folder: str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino


def _files(folder: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
    """All paths below `folder`. Links are followed, except back to one of the folders `above`."""
    if (identity := _identity(folder)) in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry.path, above | {identity})
        else:
            yield entry.path


def _samples(
    root: str, class_to_idx: dict[str, int], is_valid_file: Callable[[str], bool] | None
) -> list[tuple[str, int]]:
    files: dict[str, list[str]] = {_normalized(name): [] for name in class_to_idx}
    for entry in _entries(root):
        if entry.is_dir() and (name := _normalized(entry.name)) in files:
            files[name] += _files(entry.path, frozenset([_identity(root)]))
    if is_valid_file is None:
        _warn_of_unread([path for paths in files.values() for path in paths])
    accepts = is_valid_file or (lambda path: path.lower().endswith(_EXTENSIONS))
    return [
        (path, class_to_idx[name])
        for name in sorted(class_to_idx)
        for path in sorted(filter(accepts, files[_normalized(name)]), key=_position)
    ]


def _position(path: str) -> tuple[str, str, str]:
    folder, _, name = _normalized(path).rpartition(os.sep)
    return folder, name, path


def _warn_of_unread(paths: list[str]) -> None:
    if unread := [path for path in paths if path.lower().endswith(_UNREAD_EXTENSIONS)]:
        warnings.warn(
            f"ImageFolder: passing over {len(unread)} files such as {min(unread)}, which Pillow "
            "reads only with a plug-in. Convert them, or register one and pass is_valid_file=.",
            stacklevel=4,
        )
