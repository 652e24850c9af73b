"""Calls kernels with NumPy's floating point warnings turned off."""

import contextvars
from typing import Any

import numpy as np

from distrt._backends import Kernel

# Overflow and division by zero are ordinary here, and a warning would come from some ranks only.
# NumPy keeps that setting in a context variable, and entering a context costs a tenth of what
# `np.errstate` does.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
#: A context cannot be entered twice, as a second thread or a signal handler would do, so each call
#: runs in a copy.
quiet_context = _quiet.copy


def launch(kernel: Kernel, *arguments: Any) -> Any:
    return quiet_context().run(kernel, *arguments)
