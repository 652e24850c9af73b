"""Checkpoints that are saved on any layout and number of ranks, and load on any other.

A checkpoint is a folder with an index and a shard file for each rank that had data to write.
Tensors are stored as checksummed blocks, so a rank reads only the blocks that overlap its shard.
docs/checkpoints.md specifies the format.
"""

from distrt.checkpoint._background import SaveHandle
from distrt.checkpoint._folder import exists
from distrt.checkpoint._load import load
from distrt.checkpoint._save import save

__all__ = ["SaveHandle", "exists", "load", "save"]
