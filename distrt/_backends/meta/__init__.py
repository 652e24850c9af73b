"""The meta back end: shards with a shape and a dtype but no data, for `distrt plan`.

It is like PyTorch's meta device, but also reports allocations and kernels to listeners.
`MetaPlatform` in platform.py is the entry point.
"""
