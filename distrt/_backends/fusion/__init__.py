"""The device-independent half of the kernel generator.

1. An op describes itself as a primitive (`primitives`). An elementwise op's description is its own
   NumPy formula, traced into scalar operations (`formulas`).
2. `groups` composes several primitives. Views, slices and `cat`s become index arithmetic.
3. `loops` arranges a group as loops over rows and columns, once the arrays' strides are known.
4. A back end turns those loops into code, and `kernels` allocates the results and launches it.

Every operation is rounded as it would be alone, so a result does not depend on the grouping.
"""
