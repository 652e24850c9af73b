"""Runs programs: task by task or as CUDA graphs, for one or many micro-batches."""
