"""Attaches the ops to Tensor as methods.

Each family lists its methods in a class, and `attach_methods` copies them to Tensor at import. Type
checkers see `TensorMethods` as Tensor's base class.
"""

from distrt._core.tensor import Tensor
from distrt._ops.backward import BackwardMethods
from distrt._ops.conversion import ConversionMethods
from distrt._ops.creation import CreationMethods
from distrt._ops.elementwise import ElementwiseMethods
from distrt._ops.in_place import SynonymMethods
from distrt._ops.indexing import IndexingMethods
from distrt._ops.interop import InteropMethods
from distrt._ops.metadata import MetadataMethods
from distrt._ops.normalization import NormalizationMethods
from distrt._ops.products import ProductMethods
from distrt._ops.reductions import ReductionMethods
from distrt._ops.shaping import ShapingMethods


class TensorMethods(
    BackwardMethods,
    ConversionMethods,
    CreationMethods,
    ElementwiseMethods,
    IndexingMethods,
    InteropMethods,
    MetadataMethods,
    NormalizationMethods,
    ProductMethods,
    ReductionMethods,
    ShapingMethods,
    SynonymMethods,
):
    # This makes `numpy_scalar * tensor` call the tensor's reflected operator.
    __array_priority__ = 1000


def attach_methods() -> None:
    """Copy the families' members to Tensor, leaving out what Python puts in every class."""

    class Empty:
        pass

    for family in TensorMethods.__mro__[:-1]:
        for name in vars(family).keys() - vars(Empty).keys() - {"__hash__"}:
            setattr(Tensor, name, vars(family)[name])
