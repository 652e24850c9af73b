"""Running array code without NumPy's floating point warnings."""

import contextvars
from typing import Any

import numpy as np

from distrt._backends import Kernel

# Overflow and division by zero are ordinary here, and a warning would come from some ranks only.
# NumPy keeps that setting in a context variable, and entering a context costs a tenth of what
# `np.errstate` does.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")


def launch(kernel: Kernel, *arguments: Any) -> Any:
    # A context cannot be entered twice, which a second thread or a signal handler would do.
    return _quiet.copy().run(kernel, *arguments)
