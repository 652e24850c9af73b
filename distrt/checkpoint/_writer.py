"""Carries out a save: each rank writes its shard file, and then rank 0 commits the index."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from distrt import _transport as transport
from distrt._core.tensor.host import HostArray
from distrt._layout.world import world
from distrt.checkpoint._collective import collective_step, consume_all
from distrt.checkpoint._documents import checksum, file_errors
from distrt.checkpoint._files import OutputFile, bytes_of, remove
from distrt.checkpoint._folder import Replacement, require_shared, shard_name
from distrt.checkpoint._index import INDEX_NAME, index_text
from distrt.checkpoint._save_plan import OP, SavePlan

#: The checksums of the blocks in each rank's file.
Checksums = Mapping[int, Sequence[str]]


class Writer:
    """One rank's part in one save. `members` are those of the index that are known beforehand."""

    def __init__(self, folder: Path, plan: SavePlan, members: Mapping[str, Any]) -> None:
        self.folder = folder
        self.plan = plan
        self._members = members
        #: Only rank 0 uses it.
        self.replacement = Replacement(OP, folder)
        #: Rank 0's token, once the save has begun.
        self.token = ""

    # Steps that all ranks take together

    def run(self, blocks: Iterator[HostArray]) -> None:
        self.begin()
        self.finish(lambda: consume_all(blocks, self.write_shard), self.commit)

    def begin(self) -> None:
        """Prepare the folder, and check that all ranks see it."""
        with self._abandoning_on_error():
            with collective_step(OP, "preparing the folder") as step:
                if world.rank == 0:
                    self.replacement.begin()
                    step.report = self.replacement.token
            self.token = step.reports[0]
            with collective_step(OP, "finding the folder"), file_errors(OP, self.folder):
                if world.rank == 0:
                    self.replacement.require_claim()
                else:
                    require_shared(self.folder, self.token)

    def finish(
        self, write: Callable[[], list[str]], commit: Callable[[Checksums], list[str]]
    ) -> None:
        """Call `write` on all ranks and `commit` on rank 0. They act as the methods below."""
        with self._abandoning_on_error():
            with collective_step(OP, "writing the shards") as written:
                written.report = write()
            with collective_step(OP, "writing the index") as step:
                if world.rank == 0:
                    step.report = commit(dict(enumerate(written.reports)))
        self.replacement.unlock()
        with collective_step(OP, "removing the old files"):
            for name in step.reports[0][world.rank :: world.size]:
                remove(self.folder / name)

    @contextlib.contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.replacement.unlock()
            # After a divergence or an interrupt, the ranks are not at the same step.
            if isinstance(error, Exception) and not isinstance(error, transport.DivergenceError):
                with collective_step(OP, "removing the unfinished files"):
                    if world.rank == 0:
                        self.replacement.abandon()
            raise

    # Steps that never communicate

    def write_shard(self, blocks: Iterable[HostArray]) -> list[str]:
        """Write this rank's file, if it has one. Returns the checksums of the blocks."""
        checksums = []
        if self.plan.sizes[world.rank]:
            path = self.folder / shard_name(self.token, world.rank)
            with file_errors(OP, path), OutputFile(path) as file:
                for block in blocks:
                    checksums.append(checksum(bytes_of(block)))
                    file.write(bytes_of(block))
        return checksums

    def commit(self, checksums: Checksums) -> list[str]:
        """Put the new index in place. Returns the names of the files that are no longer needed."""
        tensors, files = self.plan.listing(self.token, checksums)
        with file_errors(OP, self.folder / INDEX_NAME):
            text = index_text(self._members, tensors, files)
        return self.replacement.commit(text, files)
