"""Files of format version 1, which every release must open. They are never written again."""

import json
from pathlib import Path

import numpy as np
import pytest
import xxhash

import distrt as flow
from distrt._layout import dtypes
from tests.checkpoint.support import PLAIN, exactly
from tests.checkpoint.training import assert_same_run, start, train
from tests.layouts import S

FIXTURES = Path(__file__).with_name("fixtures")
#: Saved on 4 ranks after two steps, with the "values" on a 2x2 mesh; and the four steps after.
CHECKPOINT, LATER_STEPS = FIXTURES / "checkpoint-1", FIXTURES / "checkpoint-1-later-steps.json"
FILE = FIXTURES / "file-1.safetensors"

FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS]
GRID = np.arange(15).reshape(5, 3) % 7


def version_1_values():
    tensors = {name: flow.tensor(GRID).to(dtypes.from_name(name)) for name in DTYPES}
    return tensors | {"0-d": flow.tensor(2.5), "empty": flow.ones(0, 3), "plain": PLAIN}


@pytest.mark.mpi
def test_the_checkpoint_resumes():
    state = start({"0.weight": S(1)}, seed=1) | {"values": None}
    flow.checkpoint.load(CHECKPOINT, state)
    assert exactly(state["values"]) == exactly(version_1_values())
    assert_same_run(train(state, 4), json.loads(LATER_STEPS.read_text()))


def test_the_file_opens():
    loaded = flow.load(FILE)
    assert exactly(loaded["values"]) == exactly(version_1_values())
    assert exactly(loaded["tied"]) == exactly([flow.nn.Parameter(flow.ones(2))] * 2)
    assert loaded["tied"][0] is loaded["tied"][1]


def test_the_reader_in_the_manual_reads_old_and_new_checkpoints(folder):
    manual = (FIXTURES.parents[2] / "docs" / "checkpoints.md").read_text()
    names = {}
    exec(manual.rpartition("```python")[2].partition("```")[0], names)
    flow.checkpoint.save(folder, {"values": version_1_values()})
    for checkpoint in (CHECKPOINT, folder):
        np.testing.assert_array_equal(names["read"](checkpoint, "values.float32"), GRID)
        first, _, rest = (checkpoint / "index.json").read_bytes().partition(b"\n")
        assert xxhash.xxh3_64_hexdigest(rest).encode() in first
