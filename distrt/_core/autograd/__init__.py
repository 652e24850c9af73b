"""Reverse-mode automatic differentiation.

The dispatcher records a node on the `tape` for each op, as its `backward_plan` says. The `engine`
runs the nodes, `grad_layout` brings each gradient to its tensor's layout, and `hooks` adds it to
`.grad`. Gradients are computed with tensor ops, so they are sharded as any other op is.
"""
