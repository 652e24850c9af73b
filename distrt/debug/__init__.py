"""Tools that show which rank holds what, and what moves between ranks.

`show` draws the layout of a tensor or a module. `trace` lists the transfers of a block of code,
each with its line and reason. `no_implicit_transfers` turns those that the program did not ask for
into errors.
"""

from distrt._core.trace.events import Transfer
from distrt._core.trace.reasons import ImplicitTransferError
from distrt.debug._show import show
from distrt.debug._trace import no_implicit_transfers, trace

__all__ = ["ImplicitTransferError", "Transfer", "no_implicit_transfers", "show", "trace"]
