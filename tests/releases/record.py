"""Records what a release promises: its public names, its command's flags, and some pickles.

    python -m tests.releases.record FOLDER

Run it once, with that release's distrt, and never remake the files.
"""

import contextlib
import inspect
import io
import json
import pickle
import re
import sys
from pathlib import Path

import distrt as flow
from distrt_launch import cli
from scripts.api_docs import public_modules, public_names
from tests.releases.objects import objects

COMMANDS = ["run", "doctor", "plan", "checkpoint"]


def parameters(value):
    """Each as its name, its kind and its default's text. None for what has no signature."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None

    def text(default):
        name = getattr(default, "__name__", None)
        return name or re.sub(r"<.* at 0x\w+>", "<object>", repr(default))

    return " ".join(
        f"{each.name}:{each.kind.value}"
        + ("" if each.default is each.empty else f"={text(each.default).replace(' ', '')}")
        for each in found
    )


def members(kind):
    """The public members and the operators that a class of distrt's defines or inherits."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("distrt")]
    names = {name for base in bases for name in vars(base)}
    operators = {
        n for n in names if re.fullmatch("__.+__", n) and inspect.isfunction(getattr(kind, n))
    }
    return sorted({n for n in names if not n.startswith("_")} | operators - {"__init__"})


def public_api():
    """`signatures` has each public name, and `homes` the path by which a pickle names its value."""
    signatures, homes, seen = {}, {}, set()
    for module in public_modules():
        for name in public_names(module):
            path, value = f"{module.__name__}:{name}", getattr(module, name)
            signatures[path] = parameters(value)
            if (
                inspect.isclass(value) or inspect.isfunction(value)
            ) and "<" not in value.__qualname__:
                home = f"{value.__module__}:{value.__qualname__}"
                with contextlib.suppress(pickle.PicklingError):
                    pickle.dumps(value)
                    homes[path] = home
            if inspect.isclass(value):
                for member in members(value):
                    found = inspect.getattr_static(value, member)
                    # What a class inherits unchanged from another public class is listed once.
                    if (member, id(found)) not in seen:
                        seen.add((member, id(found)))
                        signatures[f"{path}.{member}"] = parameters(getattr(value, member))
    return {"signatures": signatures, "homes": homes}


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text.getvalue())))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print(f"Recording {flow.__file__}")
    api = public_api() | {"flags": {command: flags(command) for command in COMMANDS}}
    (folder / "api.json").write_text(json.dumps(api, indent=0, sort_keys=True) + "\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects()))
