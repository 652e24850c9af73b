"""Chooses how to shard a model: `search` returns a `Strategy`."""

from distrt.auto._search import search
from distrt.auto._strategy import Strategy

__all__ = ["Strategy", "search"]
