"""Letting OpenBLAS's idle threads go to sleep sooner.

After each product they spin for a tenth of a second, on the cores that the threads of the tuned
kernels need next. One linear layer would halve the speed of the convolutions that follow it.
"""

import contextlib
import os
import threading

_VARIABLE = "OPENBLAS_THREAD_TIMEOUT"
#: Threads spin for 2**_TIMEOUT clock cycles, which covers the gap between consecutive products.
_TIMEOUT = 19


def shorten_blas_spinning() -> None:
    """Shorten OpenBLAS's spinning, unless the user has set its timeout or uses another BLAS.

    OpenBLAS reads the variable when it is loaded, which may be long past. So it is made to read it
    again and to end its threads, as it does before a fork. The next product starts new ones.
    """
    # Another thread could be in the middle of a product.
    if _VARIABLE in os.environ or threading.active_count() > 1:
        return
    import threadpoolctl

    os.environ[_VARIABLE] = str(_TIMEOUT)
    try:
        for library in threadpoolctl.ThreadpoolController().lib_controllers:
            if library.internal_api == "openblas" and library.threading_layer == "pthreads":
                with contextlib.suppress(AttributeError):  # a build that hides these functions
                    library.dynlib.openblas_read_env()
                    library.dynlib.blas_thread_shutdown_()
    finally:
        del os.environ[_VARIABLE]
