"""The machinery behind `nn.Graph`: record eager dispatch once, optimise it, and replay it.

Each part imports only those below it:

    record/     runs `build` under a `Recorder`, and caches the result behind guards
    replay/     runs programs: task by task or as CUDA graphs, for one or many micro-batches
    passes/     rewrites programs: dead-code elimination, fusion, pipelining
    program.py  the intermediate representation: `Value`, `Instruction` and `Program`

A program belongs to one rank, and each rank optimises its own. No pass may therefore drop or
reorder a transfer, unless all ranks have agreed on it, as they do in `passes/pipelining.py`.
"""
