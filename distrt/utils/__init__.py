"""Utilities."""

from distrt.utils import global_view

__all__ = ["global_view"]
