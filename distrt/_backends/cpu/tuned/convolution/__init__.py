"""The kernels of the three convolution primitives.

`factories` picks between `winograd`, `depthwise` and `direct`. None of them calls BLAS, whose
threads would compete with the pool's, and whose sums depend on their number.
"""

from distrt._backends.cpu.tuned.convolution.factories import forward, transposed, weight

__all__ = ["forward", "transposed", "weight"]
