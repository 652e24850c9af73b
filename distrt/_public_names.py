"""Makes public classes and functions report the public module that exports them.

`flow.nn.Linear` is defined in a private module, but its `__module__` is "distrt.nn". So `help()`,
reprs and new pickles use names that stay valid when private modules move. The cost is that
`inspect.getsource` looks for such a class in the wrong file. It still finds methods and functions.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, ForwardRef

#: The private module that defines each published class or function. Doctest collection needs it.
defining_modules: dict[object, str] = {}


def publish(package: str) -> None:
    """Set `__module__` on all that `package` and its imported public submodules export.

    An object with several public names takes the one that it was defined with, if there is one,
    in the shortest module path. An object that is defined in a public module is left alone.
    """
    chosen: dict[Any, tuple[str, str]] = {}
    for module, name, value in _exports(package):
        if value not in chosen or name == value.__name__ != chosen[value][1]:
            chosen[value] = module, name
    for value, (module, name) in chosen.items():
        defining_modules[value] = value.__module__
        if isinstance(value, type):
            _bind_annotations(value)
        # Pickle looks up `__qualname__` in `__module__`, and `Placement` is public as `placement`.
        value.__module__, value.__qualname__ = module, name


def _exports(package: str) -> Iterator[tuple[str, str, Any]]:
    """Yield the module, name and value of each export that still reports a private module."""
    paths = [p for p in list(sys.modules) if f"{p}.".startswith(f"{package}.") and "._" not in p]
    for path in sorted(paths, key=lambda path: (path.count("."), path)):
        namespace = vars(sys.modules[path])
        for name in namespace.get("__all__", namespace):
            value = namespace.get(name)
            if isinstance(value, type | FunctionType) and not name.startswith("_"):
                home = value.__module__
                if home.startswith("distrt.") and "._" in home:
                    yield path, name, value


def _bind_annotations(cls: type) -> None:
    """Keep `typing.get_type_hints` evaluating string annotations in the defining module."""
    annotations = vars(cls).get("__annotations__", {})
    for name, annotation in annotations.items():
        text = getattr(annotation, "__forward_arg__", annotation)
        if isinstance(text, str):
            annotations[name] = ForwardRef(text, module=cls.__module__, is_class=True)
