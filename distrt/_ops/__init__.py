"""The ops, with one module or package per family.

A family has `Op` subclasses, which declare shapes, sharding rules, kernels and gradients (see
`_core/dispatch/op.py`), and public functions, which check arguments and call `apply`. Its
`...Methods` class lists what `methods.py` attaches to Tensor.

An op never communicates. Its rule says how it can be sharded, and the dispatcher redistributes the
operands to fit. A function that wants a particular transfer asks for it with `convert`.

A parameter `op: str` is the name of the user's call, for error messages.
"""
