"""Describes how tensors are laid out over ranks, and plans how to change that.

This layer is pure: it uses no MPI and sees no tensor data. Read it in this order:

    placement        the ranks that hold a tensor, arranged as a mesh
    sbp              how one mesh axis holds it: split (S0, S1, ...), broadcast (B), partial sum (P)
    layout           a placement with one sbp per mesh axis, or a device for a local tensor
    spec             a layout with a shape, a dtype and strides: all of a tensor's metadata
    rule             the shardings under which an op can run without communication
    solver           picks the sharding that is cheapest to reach from the operands' layouts
    redistribution   the collectives that take a tensor from one layout to another
    collectives      the messages that make up each collective

In the terms of PyTorch's DTensor, a placement is a `DeviceMesh`, and split, broadcast and partial
sum are `Shard`, `Replicate` and `Partial`. A *shard* is the part of a tensor that one rank holds.
A dimension is *whole* if it is not split, and an *addend* is one rank's term of a partial sum.
"""
