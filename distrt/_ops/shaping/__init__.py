"""Views, and ops that join, cut or repeat tensors."""

from distrt._ops.shaping.views import ShapeMethods, permute, reshape

__all__ = ["permute", "reshape"]


class ShapingMethods(ShapeMethods):
    pass
