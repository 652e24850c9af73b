"""Every op against PyTorch: values, dtypes and gradients, local and on every layout."""

import functools
import os

import ml_dtypes
import numpy as np
import pytest
import torch

import distrt as flow
from tests.layouts import WORLD, everywhere, placements
from tests.ops.compare import HALF_TOLERANCE, assert_matches, layout_cases, reference, run
from tests.ops.row import all_rows

torch.set_num_threads(1)

every_row = pytest.mark.parametrize("row", all_rows(), ids=repr)
# How many combinations of layouts a row gets. Two ranks try all of a binary op's on matrices.
LIMIT = int(os.environ.get("DISTRT_TEST_LAYOUTS", {1: 4, 2: 16}.get(WORLD, 5)))


@every_row
def test_local(row):
    arrays = row.arrays()
    assert_matches(run(row, arrays), reference(row, arrays), row.tolerance, row)
    if row.twice and any(row.differentiated(arrays)):
        expected = reference(row, arrays, twice=True)
        assert_matches(run(row, arrays, twice=True), expected, 10 * row.tolerance, row)


@pytest.mark.mpi
@every_row
def test_global(row):
    arrays = row.arrays()
    expected = reference(row, arrays)
    for placement in placements():
        for layouts in layout_cases(row, arrays, placement, LIMIT):
            found = run(row, arrays, placement, layouts)
            assert_matches(found, expected, row.tolerance, f"{row} as {layouts} on {placement}")


@pytest.mark.mpi
@every_row
def test_under_autocast(row):
    """Half of the runs use each low precision. A float32 op gets low-precision inputs to widen."""
    low, host_type = [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)][WORLD % 2]
    arrays, cast, tolerance = row.arrays(), None, 3 * HALF_TOLERANCE[low]
    if row.autocast == "float32":
        arrays = [a.astype(host_type) if a.dtype == np.float32 else a for a in arrays]
        cast, tolerance = torch.float32, row.tolerance
    elif row.autocast == "low":
        cast = getattr(torch, low)
    elif row.autocast is None:
        tolerance = row.tolerance
    expected = reference(row, arrays, cast=cast)
    scope = functools.partial(flow.autocast, "cpu", getattr(flow, low))
    cases = layout_cases(row, arrays, everywhere(), 1)[:2]
    for placement, layouts in [(None, None)] * (WORLD < 3) + [
        (everywhere(), case) for case in cases
    ]:
        found = run(row, arrays, placement, layouts, scope=scope)
        context = f"{row} as {layouts} under {low}"
        assert_matches(found, expected, tolerance, context, dtypes=row.autocast is not False)
