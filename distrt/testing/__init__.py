"""Checks to call from your own tests."""

from distrt.testing._check_op import check_op

__all__ = ["check_op"]
