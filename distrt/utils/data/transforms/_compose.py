"""`Compose`, which chains transforms and fuses neighbouring ones, and `Lambda`."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from distrt.utils.data._pillow import is_image
from distrt.utils.data.transforms import _numba_resize
from distrt.utils.data.transforms._editors import PillowEditor
from distrt.utils.data.transforms._geometry import Geometric, RandomResizedCrop, Resize
from distrt.utils.data.transforms._values import Normalize, PILToTensor, ToTensor

Transform = Callable[[Any], Any]


def _is_plain(step: object, kind: type) -> bool:
    """Whether it is one of distrt's own, with no override or hook that fusing would skip."""
    is_ours = isinstance(step, kind) and type(step).__module__ == ToTensor.__module__
    return is_ours and getattr(step, "_module_hooks", None) is None


class Compose:
    """Apply transforms in order.

    On a Pillow image, neighbouring resizes, crops, flips, `ToTensor` and `Normalize` run together.
    That gives exactly the values of running them one by one.

    >>> from distrt.utils.data import transforms
    >>> steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    >>> steps(np.array([[0, 255]], np.uint8)).tolist()
    [[[-1.0, 1.0]]]
    """

    def __init__(self, transforms: Iterable[Transform]) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(f"Compose: expected a list of transforms, not {transforms!r}.")
        self.transforms = transforms if isinstance(transforms, list) else list(transforms)
        for step in self.transforms:
            if not callable(step) or isinstance(step, type):
                raise TypeError(f"Compose: expected transforms such as ToTensor(), not {step!r}.")
        kinds = set(map(type, self.transforms))
        if kinds & {Resize, RandomResizedCrop} and kinds & {ToTensor, PILToTensor}:
            # Loaded here, the kernels are inherited by each epoch's forked workers.
            with contextlib.suppress(ImportError):
                _numba_resize.is_available()

    def __call__(self, img: Any) -> Any:
        steps = deque(self.transforms)
        while steps:
            if is_image(img) and any(_is_plain(steps[0], kind) for kind in (Geometric, ToTensor)):
                img = _run_together(PillowEditor(img), steps)
            else:
                img = steps.popleft()(img)
        return img

    def __repr__(self) -> str:
        return "Compose(" + "".join(f"\n    {step}" for step in self.transforms) + "\n)"


def _run_together(editor: PillowEditor, steps: deque[Transform]) -> Any:
    """Take as many steps from the front as can be fused, and return their result."""

    def take(kind: type) -> Any:
        return steps.popleft() if steps and _is_plain(steps[0], kind) else None

    while step := take(Geometric):
        step._edit(editor)
    if step := take(ToTensor):
        return step._finish(editor, take(Normalize))
    if step := take(PILToTensor):
        return step._finish(editor)
    return editor.result()


class Lambda:
    """A function as a transform.

    >>> flow.utils.data.transforms.Lambda(lambda x: 1 - x)(flow.ones(1)).tolist()
    [0.0]
    """

    def __init__(self, lambd: Transform) -> None:
        if not callable(lambd):
            raise TypeError(f"Lambda: expected a function, not {type(lambd).__name__}.")
        self.lambd = lambd

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)

    def __repr__(self) -> str:
        return "Lambda()"
