"""What happens once, when distrt is imported."""

import os

from distrt import _transport as transport
from distrt._backends.cpu.allocator import keep_freed_memory
from distrt._backends.cpu.openblas import shorten_blas_spinning
from distrt._backends.cpu.threads import share_cores
from distrt._core.dispatch.autocast import describe_scope
from distrt._layout.world import world
from distrt._ops.methods import attach_methods
from distrt._transport.connection import link


def start() -> None:
    # First, while this is the only thread.
    shorten_blas_spinning()
    transport.start()
    transport.set_scope_describer(describe_scope)
    share_cores(world.local_size)
    keep_freed_memory()
    attach_methods()
    # Only a rank has the folder, and none of its descendants.
    if link.report_dir is not None and (spans := os.environ.pop("DISTRT_TRACE_SPANS", None)):
        from distrt.debug._timeline_recording import record_into

        record_into(link.report_dir, int(spans))
