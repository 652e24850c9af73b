"""Reports each transfer of tensor data, with the user's line and the reason for it.

`events` has the stream that `flow.debug.trace`, `distrt run --trace` and `distrt plan` listen to.
`origins` says where a transfer comes from, and whether the user asked for it. `reasons` explains
the transfers that the user did not ask for, and enforces `no_implicit_transfers`.
"""
