"""Holds `python -m distrt.distributed.launch`. The collectives are in `distrt.comm`."""

__all__: list[str] = []
