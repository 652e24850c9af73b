import pytest

from distrt._layout.world import world


@pytest.fixture
def world_of(monkeypatch):
    """Pretend that the job has this many ranks. Layouts are pure, so nothing communicates."""
    return lambda size: monkeypatch.setattr(world, "size", size)
