import pytest

import distrt as flow
from tests.checkpoint.support import from_all_ranks


@pytest.fixture
def folder(tmp_path):
    """A path that does not exist yet, and is the same on every rank."""
    state = flow.get_rng_state()
    yield from_all_ranks(tmp_path)[0] / "a checkpoint é"
    flow.set_rng_state(state)
