"""The main process's handle on one worker."""

from __future__ import annotations

import contextlib

# `join` would import this at exit, which makes Python forget that Ctrl-C is what ends it.
import multiprocessing.connection
import os
import signal
import socket
import sys
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

from distrt.utils.data._protocol import Fetch
from distrt.utils.data._workers import errors
from distrt.utils.data._workers.blocks import MappedBlocks
from distrt.utils.data._workers.channel import Channel, Reply, Returned, Skip
from distrt.utils.data._workers.errors import Failure
from distrt.utils.data._workers.isolation import JOB_SIGNALS, as_parent
from distrt.utils.data._workers.shared_batch import ReceivedBatch
from distrt.utils.data._workers.worker_loop import run_worker

#: How long a worker whose socket has closed gets to show its exit status.
_DYING_SECONDS = 2.0

_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _disown_all() -> None:
    """A worker learns of its parent's death from the socket, so no other process may hold it."""
    for worker in list(_workers):
        worker.disconnect()


os.register_at_fork(after_in_child=_disown_all)


def resolve_context(context: Any) -> Any:
    """The `multiprocessing` context for None, the name of a start method or a context."""
    if context is None:
        context = "fork" if sys.platform == "linux" else "spawn"
    return multiprocessing.get_context(context) if isinstance(context, str) else context


class _SentLater:
    """Pickles as None, and posts the pickle of its content on a channel instead.

    `multiprocessing` would wait until the child has read it, for ever if the child dies first. It
    has to be made while the process starts, since only then can locks and queues be pickled.
    """

    def __init__(self, content: object, channel: Channel) -> None:
        self._content, self._channel = content, channel

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            self._channel.post(bytes(ForkingPickler.dumps(self._content)))
        except Exception as error:
            error.add_note(
                "DataLoader: workers that are not forked get the dataset, collate_fn and "
                "worker_init_fn by pickle. Define them at the top level of a module."
            )
            raise
        return _nothing, ()


def _nothing() -> None:
    return None


@contextlib.contextmanager
def _forking() -> Iterator[None]:
    """Block signals during a fork, so that the child never runs this process's handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        with warnings.catch_warnings():
            # The threads of MPI, BLAS and the kernels hold nothing that a worker uses.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Worker:
    def __init__(self, index: int) -> None:
        self.index = index
        ours, self._theirs = socket.socketpair()
        self.channel = Channel(ours, blocks=False)
        self._mapped = MappedBlocks()
        self._process: Any = None
        _workers.add(self)

    def start(self, context: Any, fetch: Fetch, count: int, prefetch_factor: int) -> None:
        forks = context.get_start_method() == "fork"
        sent = fetch if forks else _SentLater(fetch, self.channel)
        process = context.Process(
            target=run_worker,
            args=(self._theirs, sent, self.index, count, prefetch_factor, as_parent()),
            name=f"DataLoader worker {self.index}",
            daemon=True,
        )
        with self._theirs, _forking() if forks else contextlib.nullcontext():
            process.start()
            self._process = process

    def flush(self) -> None:
        """Send what is waiting, with the numbers of the blocks that have become free."""
        if finished := self._mapped.take_finished():
            self.channel.post(Returned(finished))
        self.channel.flush()

    def receive(self) -> dict[int, ReceivedBatch | Failure]:
        """Return the results in one read, by job id. Raises if the worker has died."""
        try:
            return {reply.job_id: self._accept(reply) for reply in self.channel.receive()}
        except EOFError:
            self._process.join(_DYING_SECONDS)
        raise self._death()

    def _accept(self, reply: Reply) -> ReceivedBatch | Failure:
        for number in reply.new_blocks:
            self._mapped.add(number, self.channel.descriptors.popleft())
        self._mapped.forget(reply.forgotten_blocks)
        if isinstance(reply.outcome, Failure):
            return reply.outcome
        return ReceivedBatch(reply.outcome, self._mapped)

    def check_alive(self) -> None:
        """Raise if the worker has died. Its socket stays open if it has forked a child."""
        if self._process.exitcode is not None:
            raise self._death()

    def _death(self) -> RuntimeError:
        return errors.death(self.index, self._process.pid, self._process.exitcode)

    def ask_to_stop(self) -> None:
        if self._process is None:
            return
        self.channel.post(Skip(then_exit=True))
        self.channel.flush()
        # This releases a worker that is sending a batch.
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RD)

    def wait(self, deadline: float) -> None:
        # A worker with unsent messages has not received the request to stop, so do not wait.
        if self._process is not None and not self.channel.has_unsent:
            self._process.join(max(0.0, deadline - time.monotonic()))

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
        self._theirs.close()
        self.disconnect()

    def disconnect(self) -> None:
        self.channel.close()
        self._mapped.forget_all()
        self._process = None


def stop(workers: Sequence[Worker], grace_seconds: float) -> None:
    """End the workers. Each gets `grace_seconds` to finish the batch that it is making."""
    deadline = time.monotonic() + grace_seconds
    try:
        for worker in workers:
            worker.ask_to_stop()
        for worker in workers:
            worker.wait(deadline)
    finally:
        for worker in workers:
            worker.kill()
