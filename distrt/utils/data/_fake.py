"""Data loading on a fake rank, which has no workers and no other ranks."""

from __future__ import annotations

from distrt._backends import backend_for
from distrt._core.tensor import Tensor, wrap
from distrt._layout import dtypes
from distrt._layout.layout import Layout
from distrt._layout.spec import make_spec
from distrt.utils.data._fetcher import own_rows
from distrt.utils.data._global_batch import BatchAssembler, BatchMetadata, layout_for
from distrt.utils.data._iterator import LoaderIterator
from distrt.utils.data._pytree_spec import Path, TensorField


class FakeBatchAssembler(BatchAssembler):
    """Loads the first rank's samples, which has some in every batch, and takes all to be alike."""

    def __init__(self, layout: Layout, is_batched: bool, is_default: bool) -> None:
        super().__init__(layout, is_batched, is_default)
        self.coords = self._first_coords = self._coords[self._placement._ranks[0]]
        self._count = 0

    def agreed_count(self, reports: list[BatchMetadata]) -> int:
        self._count = reports[0].count
        return self._count

    def _global(
        self, path: Path, fields: dict[int, TensorField], own: Tensor | None, lineage: int
    ) -> Tensor:
        field, shape = next(iter(fields.values())), self._global_shape(path, fields)
        if self._is_split:
            loaded = own_rows(self._count, self._first_coords).stop
            shape = (field.shape[0] * self._count // loaded, *shape[1:])
        spec = make_spec(shape, dtypes.from_name(field.dtype), layout_for(self.layout, len(shape)))
        if spec.local_shape is None:
            return wrap(None, spec, lineage)
        shard = backend_for(spec.layout.device).empty(spec.local_shape, spec.dtype)
        return wrap(shard, spec, lineage)


class FakeLoaderIterator(LoaderIterator):
    """Loads in this process, into memory that is not pinned."""

    _assembler_class = FakeBatchAssembler

    def _start(self) -> None:
        if self._loader.num_workers and self._loader.worker_init_fn is not None:
            # The dataset may rely on its worker_init_fn.
            self._fetcher().start_worker(0, 1)
        super()._start()

    def _worker_count(self) -> int:
        return 0

    @property
    def _pins(self) -> bool:
        return False
