"""Seeing where tensors lie, and what moves between ranks."""

from distrt._core.trace.events import Transfer
from distrt._core.trace.reasons import ImplicitTransferError
from distrt.debug._show import show
from distrt.debug._trace import no_implicit_transfers, trace

__all__ = ["ImplicitTransferError", "Transfer", "no_implicit_transfers", "show", "trace"]
