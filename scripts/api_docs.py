"""Writes docs/api.md from the code. tests/test_docs.py fails if that page is out of date."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

import distrt

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# API

This page lists every public name, by module. What distrt adds to PyTorch has its signature and a
summary, and `help()` gives its arguments and an example. Where PyTorch has a name from the compact
lists, it works the same way here, unless [Differences](differences.md) says otherwise.

<!-- Made by `python scripts/api_docs.py`. -->
"""

#: Patterns for the names that PyTorch lacks, or that take more arguments here. A class that is
#: listed shows its own methods too.
ADDITIONS = [
    "flow.DivergenceError",
    "flow.Tensor.is_global",
    "flow.Tensor.is_local",
    "flow.Tensor.placement",
    "flow.Tensor.sbp",
    "flow.Tensor.*to_global",
    "flow.Tensor.to_local",
    "flow.amp.StaticGradScaler",
    "flow.auto.*",
    "flow.checkpoint.*",
    "flow.comm.*",
    "flow.custom_op",
    "flow.debug.*",
    "flow.distribute",
    "flow.env.*",
    "flow.global_to_global",
    "flow.load",
    "flow.local_to_global",
    "flow.models.*",
    "flow.nn.Module.to_global",
    "flow.nn.Module.to_local",
    "flow.nn.graph.*",
    "flow.nn.parallel.Pipeline",
    "flow.nn.parallel.enable_zero",
    "flow.placement",
    "flow.save",
    "flow.sbp.split",
    "flow.testing.*",
    "flow.to_global",
    "flow.to_local",
    "flow.utils.data.DataLoader",
    "flow.utils.global_view.*",
]


def public_modules(package: ModuleType = distrt) -> Iterator[ModuleType]:
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def public_names(module: ModuleType) -> list[str]:
    names = getattr(module, "__all__", None)
    if names is None:
        names = [name for name in vars(module) if not name.startswith("_")]
    # A module without a spec is a namespace of settings, which no section of its own lists.
    values = {name: getattr(module, name) for name in names}
    return [name for name, v in values.items() if not (inspect.ismodule(v) and v.__spec__)]


def paragraph(label: str, names: list[str]) -> list[str]:
    text = " ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lower(), name)))
    return [textwrap.fill(f"**{label}:** {text}", 100), ""] if names else []


def is_addition(path: str) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in ADDITIONS)


def signature(value: object, is_method: bool) -> str:
    """The public parameters. Annotations are left out, because they use private names."""
    if not callable(value) or (inspect.isclass(value) and not is_made_by_users(value)):
        return ""
    parameters = list(inspect.signature(value).parameters.values())[is_method:]
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]
    return str(inspect.Signature(bare)).replace("distrt.", "flow.")


def is_made_by_users(cls: type) -> bool:
    graph = distrt.nn.graph
    return not issubclass(
        cls, Exception | distrt.debug.Transfer | graph.GraphConfig | graph.GraphModule
    )


def bullet(owner: object, name: str, prefix: str = "", indent: str = "") -> str:
    """A list item with the signature and the first paragraph of the docstring."""
    value = getattr(owner, name)
    is_method = inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name))
    text = f"`{prefix}{name}{signature(value, is_method)}`"
    if summary := (inspect.getdoc(value) or "").split("\n\n")[0]:
        text += f": {summary}"
    return textwrap.fill(
        text,
        100,
        initial_indent=f"{indent}- ",
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def documented_methods(cls: type) -> list[str]:
    return [
        name
        for name in vars(cls)
        if not name.startswith("_")
        and inspect.isroutine(method := getattr(cls, name))
        and (method.__doc__ and method.__module__.startswith("distrt"))
    ]


def bullets(title: str, owner: object, names: list[str]) -> Iterator[str]:
    for name in sorted(names, key=str.lower):
        value = getattr(owner, name)
        if is_addition(f"{title}.{name}"):
            yield bullet(owner, name)
            for method in documented_methods(value) if inspect.isclass(value) else []:
                yield bullet(value, method, ".", indent="  ")
        elif value is distrt.nn.Module:
            for method in documented_methods(value):
                if is_addition(f"{title}.{name}.{method}"):
                    yield bullet(value, method, f"{name}.")


def section(title: str, owner: object, names: list[str]) -> list[str]:
    described = list(bullets(title, owner, names))
    values = {name: getattr(owner, name) for name in names if not is_addition(f"{title}.{name}")}
    classes = [name for name, value in values.items() if inspect.isclass(value)]
    functions = [name for name, value in values.items() if is_function(value)]
    rest = [name for name in values if name not in classes + functions]
    is_class = inspect.isclass(owner)
    return [
        f"## {title}",
        "",
        *([*described, ""] if described else []),
        *paragraph("Classes", classes),
        *paragraph("Methods" if is_class else "Functions", functions),
        *paragraph("Properties" if is_class else "Values", rest),
    ]


def is_function(value: object) -> bool:
    # `flow.sbp.broadcast` is a value, although OneFlow's programs may also call it.
    return callable(value) and not isinstance(value, type | distrt.sbp.sbp)


def render() -> str:
    lines = [INTRODUCTION]
    for module in public_modules():
        title = module.__name__.replace("distrt", "flow", 1)
        if names := public_names(module):
            lines += section(title, module, names)
        if module is distrt:
            members = [name for name in dir(distrt.Tensor) if not name.startswith("_")]
            lines += section("flow.Tensor", distrt.Tensor, members)
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
