"""How a call such as `x @ w` becomes transfers, a kernel call and a node on the tape.

Take global `x` and `w` that are both split by rows, so that `w` is split along the dimension that
the product sums over and `x` is not.

1. `Tensor.__matmul__` is defined in `_ops/products/matrices.py`. It passes the op class `Matmul`
   (an `op.Op`) and the operands to `dispatcher.apply`, or to its shortcut `binary_fast_path`.
2. `apply` looks up a `plan.Plan` by the op and the operands' specs: their global shape, dtype,
   strides and layout. All ranks have the same specs, so they agree without communicating.
3. A plan is built on first use. It asks the op for its output's shape and its sharding rule
   (`mk,kn->mn`), and `_layout.solver.solve` picks the cheapest layouts that the rule allows. Here
   it may gather `w`, or split `x` by columns, which makes the output a partial sum.
4. Each operand that needs another dtype or layout gets a `preparation.Preparation`. That runs the
   function from `distributed.redistribute.mover`, which follows the steps that
   `_layout.redistribution.plan_steps` lists and calls the collectives of `_transport`.
5. `apply` runs the preparations, then the kernel on this rank's shards (see `kernels`), and wraps
   the result in a `Tensor` with the planned spec. A partial sum is not added up yet: that is a
   preparation of the first op that needs its value, and later ops share it (see `reuse`).
6. If an operand requires grad, `apply` attaches an `autograd.backward_plan.OpNode` to the result.

Later calls with the same specs skip step 3.
"""
