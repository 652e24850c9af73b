import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
INSTALLED_AS = {"distrt": "distrt", "launch": "distrt_launch"}
NOT_SOURCE = shutil.ignore_patterns("__pycache__", ".*", "*~")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project, with a package and a kernel that setup.cfg cannot know of."""
    folder = tmp_path_factory.mktemp("source")
    for name in INSTALLED_AS:
        shutil.copytree(ROOT / name, folder / name, ignore=NOT_SOURCE)
        (folder / name / "added" / "kernels").mkdir(parents=True)
        (folder / name / "added" / "__init__.py").touch()
        (folder / name / "added" / "kernels" / "add.cu").touch()
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    # With no format named, the wheel is built from the source archive, which checks that too.
    done = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", source],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = (source / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    expected = {
        f"{package}/{path.relative_to(source / folder)}"
        for folder, package in INSTALLED_AS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert "distrt/py.typed" in expected
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_declares_the_command_and_needs_neither_torch_nor_cupy(wheel):
    def read(name):
        (path,) = [path for path in wheel.namelist() if path.endswith(f".dist-info/{name}")]
        return wheel.read(path).decode().splitlines()

    assert "distrt = distrt_launch.cli:main" in read("entry_points.txt")
    always = [line for line in read("METADATA") if "Requires-Dist" in line and "extra" not in line]
    assert any("mpich" in line for line in always)
    assert not any("torch" in line or "cupy" in line for line in always)


def test_the_unpacked_wheel_runs_two_ranks(wheel, tmp_path):
    site = tmp_path / "site"
    wheel.extractall(site)
    script = tmp_path / "job.py"
    script.write_text("import distrt as flow; print(flow.env.get_world_size(), flow.__file__)")
    done = subprocess.run(
        [sys.executable, "-m", "distrt_launch", "run", "-n", "2", script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.splitlines() == [f"2 {site}/distrt/__init__.py"] * 2, done.stderr


def test_the_unpacked_wheel_has_the_doctors_comparisons(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    code = (
        "import sys, distrt._selfcheck.__main__ as program; program.main([]);"
        "print(program.__file__, {'torch', 'tests', 'pytest'} & set(sys.modules))"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    paths, where = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True, timeout=120
    ).splitlines()
    assert '"attention"' in paths
    assert where == f"{tmp_path}/site/distrt/_selfcheck/__main__.py set()"
