"""The whole op table on "cuda", against PyTorch on the CPU."""

import ml_dtypes
import numpy as np
import pytest

import distrt as flow
from tests.layouts import WORLD, everywhere
from tests.ops.compare import assert_matches, layout_cases, reference, run
from tests.ops.row import all_rows

ROWS = all_rows()
every_row = pytest.mark.parametrize("row", ROWS, ids=repr)


@every_row
def test_local(row, cuda):
    """On the last GPU, which with two of them is not the current one."""
    arrays, device = row.arrays(), f"cuda:{flow.cuda.device_count() - 1}"
    cuda.cuda.runtime.setDevice(0)
    assert_matches(run(row, arrays, device=device), reference(row, arrays), row.tolerance, row)


@pytest.mark.parametrize("row", [row for row in ROWS if row.autocast == "low"], ids=repr)
def test_products_in_bfloat16(row, cuda):
    arrays = [a.astype(ml_dtypes.bfloat16) if a.dtype == np.float32 else a for a in row.arrays()]
    assert_matches(run(row, arrays, device="cuda"), run(row, arrays), row.tolerance, row)


# Each rank count takes another quarter of the rows.
@pytest.mark.mpi
@pytest.mark.parametrize("row", ROWS[WORLD % 4 :: 4], ids=repr)
def test_global(row, cuda):
    arrays, placement = row.arrays(), everywhere("cuda")
    expected = reference(row, arrays)
    for layouts in layout_cases(row, arrays, placement, 1)[-3:]:
        found = run(row, arrays, placement, layouts)
        assert_matches(found, expected, row.tolerance, f"{row} as {layouts} on {placement}")
