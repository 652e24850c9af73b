"""Builds the environment in which the stages run from a checkout, without installing anything."""

from __future__ import annotations

import configparser
import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
#: The small packages that an environment made for PyTorch and CuPy may lack.
WHEELS = (
    "mpich",
    "nvidia-cudnn-frontend==1.28.0",
    "mpi4py",
    "ml_dtypes<0.7",
    "psutil",
    "threadpoolctl",
    "xxhash",
)


def download(folder: Path, python: str, machine: str) -> int:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    command += ["--dest", str(folder), "--python-version", python]
    for glibc in ("_2_28", "_2_27", "_2_17", "2014", "_2_5"):
        command += ["--platform", f"manylinux{glibc}_{machine}"]
    return subprocess.run([*command, *WHEELS]).returncode


def is_installed(name: str) -> bool:
    return any(True for _ in metadata.distributions(name=name))


def unpack(wheel: Path, prefix: Path) -> None:
    """Puts packages into PREFIX/site, and programs and libraries where pip would."""
    places = {"purelib": "site", "platlib": "site", "scripts": "bin", "headers": "include"}
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            top, _, rest = member.filename.partition("/")
            folder = "site"
            if top.endswith(".data"):
                kind, _, member.filename = rest.partition("/")
                folder = places.get(kind, "")
            if member.filename and not member.is_dir():
                os.chmod(archive.extract(member, prefix / folder), 0o755)


def _emulate_install(prefix: Path) -> None:
    site = prefix / "site"
    (site / "distrt_launch").symlink_to(ROOT / "launch")
    # The checkout's is a namespace package, which any installed package of that name would hide.
    (site / "tests").mkdir()
    (site / "tests" / "__init__.py").write_text(f"__path__ = [{str(ROOT / 'tests')!r}]\n")
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(ROOT / "setup.cfg")
    version = settings["metadata"]["version"]
    record = site / f"distrt-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: distrt\nVersion: {version}\n")


def prepare(prefix: Path, wheels: Path) -> tuple[dict[str, str], list[str]]:
    """The stages' environment variables, and the wheels that had to be unpacked."""
    (prefix / "site").mkdir()
    _emulate_install(prefix)
    missing = [w for w in sorted(wheels.glob("*.whl")) if not is_installed(w.name.split("-")[0])]
    for wheel in missing:
        unpack(wheel, prefix)

    def in_front(name: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    environment = os.environ | {
        "PYTHONPATH": in_front("PYTHONPATH", ROOT, ROOT / "scripts", prefix / "site"),
        "PATH": in_front("PATH", prefix / "bin"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        # Whatever plugins are installed, or missing, the tests run alike.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    if (library := prefix / "lib" / "libmpi.so.12").exists():
        environment.setdefault("MPI4PY_LIBMPI", str(library))
    return environment, [wheel.name for wheel in missing]
