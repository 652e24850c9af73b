"""The core of distrt: tensors, dispatch, autograd and the movement of shards between ranks.

- `tensor`: `Tensor`, its storage and views, and in-place writes.
- `dispatch`: how an op is declared, planned and run. Start there to follow `x @ w`.
- `autograd`: the tape and the backward pass.
- `distributed`: redistribution, gradient buckets, the DDP reducer and ZeRO.
- `trace`: the events that report transfers.

`state` holds the modes of each thread, and `executor` is the interface that a graph records
through.
"""
