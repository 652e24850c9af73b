"""Compiling a kernel with the real NVRTC, as CuPy would ask it to."""

import io
import re

from distrt._backends.cuda.compiler import OPTIONS


def problem(launcher, architecture):
    """The compiler's errors or its report of spilled registers, if there are any."""
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda import compiler

    # CuPy's public way to these options needs a driver.
    options = (
        *assemble_cupy_compiler_options(OPTIONS),
        *("-ftz=true", f"-arch={architecture}", "--device-as-default-execution-space"),
        "--ptxas-options=-v",
    )
    log = io.StringIO()
    program = compiler._NVRTCProgram(
        launcher.source, name_expressions=[launcher.name], method="cubin"
    )
    try:
        program.compile(options, log)
    except compiler.CompileException as error:
        return f"{launcher.name}: {error}"
    spills = re.findall(r"(\d+) bytes spill stores", log.getvalue())
    if not spills or any(map(int, spills)):
        return f"{launcher.name} spills registers: {log.getvalue()}"
    return None
