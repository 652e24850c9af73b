"""Checkpoints that are saved on any layout and number of ranks, and load on any other."""

from distrt.checkpoint._folder import exists
from distrt.checkpoint._loading import load
from distrt.checkpoint._saving import save

__all__ = ["exists", "load", "save"]
