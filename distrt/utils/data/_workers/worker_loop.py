"""The main loop of a worker process."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import socket
import threading
from queue import Empty, SimpleQueue
from typing import NoReturn

from distrt._layout.worker_guard import worker_state
from distrt.utils.data._protocol import Fetch
from distrt.utils.data._workers import shared_batch
from distrt.utils.data._workers.blocks import Block, BlockAllocator
from distrt.utils.data._workers.channel import Channel, Job, Reply, Returned, Skip
from distrt.utils.data._workers.errors import Failure
from distrt.utils.data._workers.isolation import Parent, isolate

#: A batch's memory is reused if the program frees it within this many of the worker's jobs.
_HOLDING_JOBS = 8


def run_worker(
    connection: socket.socket,
    fetch: Fetch | None,
    index: int,
    count: int,
    prefetch_factor: int,
    parent: Parent,
) -> None:
    """Answer jobs until told to stop. Without `fetch`, the first message is its pickle."""
    isolate(parent)
    worker_state.is_worker = True
    channel = Channel(connection, blocks=True)
    allocator = BlockAllocator(prefetch_factor + _HOLDING_JOBS)
    jobs: SimpleQueue[Job | None] = SimpleQueue()
    setup: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(
        None, _listen, "distrt", (channel, setup, jobs, allocator), daemon=True
    ).start()

    ready: Fetch | Failure
    try:
        ready = pickle.loads(setup.get()) if fetch is None else fetch
        assert not isinstance(ready, Failure)
        ready.start_worker(index, count)
    except Exception as error:
        ready = Failure.of(error, index)

    while (job := jobs.get()) is not None:
        outcome, lent = (
            (ready, []) if isinstance(ready, Failure) else _run(ready, job, allocator, index)
        )
        new = {block.number: block.descriptor for block in lent if block.descriptor is not None}
        reply = Reply(job.job_id, outcome, list(new), allocator.end_job(lent))
        try:
            channel.send(reply, list(new.values()))
        except ConnectionError:
            return
        for block in lent:
            block.close_descriptor()


def _run(
    fetch: Fetch, job: Job, allocator: BlockAllocator, index: int
) -> tuple[shared_batch.SharedBatch | Failure, list[Block]]:
    allocate = functools.partial(shared_batch.allocate, allocator)
    try:
        return shared_batch.pack(lambda: fetch(pickle.loads(job.pickled), allocate), allocator)
    except SystemExit:
        raise
    except BaseException as error:
        return Failure.of(error, index), []


def _listen(
    channel: Channel,
    setup: SimpleQueue[bytes],
    jobs: SimpleQueue[Job | None],
    allocator: BlockAllocator,
) -> NoReturn:
    """Receive messages. Exit when the main process has gone, even if the dataset is stuck."""
    try:
        while True:
            for message in channel.receive():
                match message:
                    case Job():
                        jobs.put(message)
                    case Returned(blocks):
                        allocator.returned.extend(blocks)
                    case Skip(then_exit):
                        with contextlib.suppress(Empty):
                            while True:
                                jobs.get_nowait()
                        if then_exit:
                            jobs.put(None)
                    case bytes():
                        setup.put(message)
    finally:
        os._exit(1)
