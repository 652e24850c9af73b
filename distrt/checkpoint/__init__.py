"""Checkpoints that are saved on any layout and number of ranks, and load on any other."""

from distrt.checkpoint._folder import exists
from distrt.checkpoint._load import load
from distrt.checkpoint._save import save

__all__ = ["exists", "load", "save"]
