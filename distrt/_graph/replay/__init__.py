"""Running programs: task by task, as CUDA graphs, and for several micro-batches."""
