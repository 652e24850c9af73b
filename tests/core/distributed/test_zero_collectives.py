"""Many tensors' shards in one transfer, copied member by member or in runs."""

import numpy as np
import pytest

from distrt import _transport as transport
from distrt._core.distributed import zero_collectives
from tests.layouts import RANK, WORLD, S, everywhere, make, shard_of

pytestmark = pytest.mark.mpi

CUTS = [((8, 3), 0), ((2, 7, 3), 1), ((1,), 0), ((3, 9), 1), ((0, 5), 1)]


@pytest.mark.parametrize("small_group", [0, 8])
def test_sums_are_scattered_and_shards_gathered(monkeypatch, small_group):
    monkeypatch.setattr(zero_collectives, "_SMALL_GROUP", small_group)
    for cuts in (CUTS[:1], CUTS):
        rng = np.random.default_rng(0)
        # In Fortran's order, which a reshape would copy if it joined dimensions.
        arrays = [np.asfortranarray(rng.integers(9, size=shape)) for shape, _ in cuts]
        specs = [make(a, S(c[1]), everywhere())._spec for a, c in zip(arrays, cuts, strict=True)]
        transfer = zero_collectives.ZeroCollectives(
            specs, 0, transport.CollectiveDescriptor("test")
        )

        sums = transfer.reduce_scatter([array * (RANK + 1) for array in arrays], 0)
        total = WORLD * (WORLD + 1) // 2
        wholes = [np.full_like(array, -1) for array in arrays]
        for array, spec, found, whole in zip(arrays, specs, sums, wholes, strict=True):
            own = shard_of(array, spec.layout, RANK)
            np.testing.assert_array_equal(found, own * total, strict=True)
            whole[tuple(slice(each.start, each.stop) for each in spec.box)] = own
        transfer.all_gather(wholes, 0)
        np.testing.assert_equal(wholes, arrays)
