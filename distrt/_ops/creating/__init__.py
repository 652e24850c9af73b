"""Making tensors."""

from distrt._ops.creating.filled import CreationMethods, ones, tensor, zeros

__all__ = ["ones", "tensor", "zeros"]


class CreatingMethods(CreationMethods):
    pass
