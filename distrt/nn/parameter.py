"""The module from which PyTorch programs import `Parameter`."""

from distrt.nn._parameter import Buffer, Parameter

__all__ = ["Buffer", "Parameter"]
