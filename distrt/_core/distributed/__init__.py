"""Moves tensors between ranks.

- `redistribute` changes a global tensor's layout, and `local_global` has the public conversions.
- `buckets` reduces the gradients of global parameters, and `ddp_reducer` those of local ones.
- `zero` is ZeRO's interface, and the `zero_*` modules implement it.
"""
