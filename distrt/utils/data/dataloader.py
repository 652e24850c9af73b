"""PyTorch's path for the loader and its collate functions."""

from distrt.utils.data._collate import default_collate, default_convert
from distrt.utils.data._fetcher import get_worker_info
from distrt.utils.data._loader import DataLoader

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]
