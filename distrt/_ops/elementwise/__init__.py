"""Arithmetic, comparisons and other functions of single elements."""

from distrt._ops.elementwise.arithmetic import ArithmeticMethods, add, mul

__all__ = ["add", "mul"]


class ElementwiseMethods(ArithmeticMethods):
    pass
