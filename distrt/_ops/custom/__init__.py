"""`flow.custom_op`, which makes a user's function of local tensors into an op on global ones.

- `decorator.py` has the public function, and `call.py` sorts the arguments of each call.
- `declaration.py` checks the rule, and applies it to the operands' shapes.
- `op.py` has the `Op` that the dispatcher runs for every custom op, and for its gradients.
- `body.py` calls the user's function on one rank's shards, and differentiates it.
- `isolation.py` refuses what that function must not do.
"""

from distrt._ops.custom.decorator import custom_op

__all__ = ["custom_op"]
