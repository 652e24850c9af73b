"""DistributedDataParallel: data parallelism on local tensors, as in PyTorch."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, cast

from distrt._core.distributed.counters import counters
from distrt._core.distributed.ddp_reducer import Reducer, require_local
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform, refuse_while_recording
from distrt._layout.world import world
from distrt.nn._conversion import check_ranks_alike
from distrt.nn._module import Module
from distrt.nn.parallel._broadcast import broadcast, broadcast_in_buckets

_OP = "DistributedDataParallel"
#: A checkpoint expects the buffers of these modules to differ from rank to rank.
wrapped_modules = weakref.WeakValueDictionary[int, Module]()


class DistributedDataParallel(Module):
    """Trains one copy of `module` on each rank, and averages their gradients during backward.

    All ranks construct it. The module's attributes, parameter names and state-dict keys stay as
    they were, with no "module." prefix. Ranks may use different parameters, but they must make the
    same number of training forward and backward passes outside `no_sync`.

    Args:
        module: A module with local parameters. A global module needs no wrapper.
        broadcast_buffers: Whether all ranks take rank 0's buffers, now and before training
            forward passes.
        broadcast_parameters: Whether all ranks start from rank 0's parameters.
        bucket_cap_mb: How many MiB of gradients are averaged in one transfer; 16 by default.
        device_ids: Has no effect. This and the rest are hints for PyTorch or OneFlow, which
            change no result.
        output_device: Has no effect.
        find_unused_parameters: Has no effect, since unused parameters are always allowed.
        gradient_as_bucket_view: Has no effect.
        static_graph: Has no effect.
        bucket_size: Has no effect. OneFlow counts the parameters of a bucket, and distrt its bytes.
        use_bucket: Has no effect.

    Raises:
        TypeError: `module` is not a module.
        ValueError: `bucket_cap_mb` is not positive.
        RuntimeError: A parameter is global, or the ranks pass different modules or options.

    Example:
        >>> model = flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(2, 1))
        >>> model(flow.ones(3, 2)).sum().backward()
        >>> model.bias.grad.tolist(), list(model.state_dict())
        ([3.0], ['weight', 'bias'])
    """

    # The wrapper shares the module's `__dict__`, and so its members. Its own attributes are slots.
    __slots__ = ("_replicas", "broadcast_buffers", "module", "require_forward_param_sync")
    _replicas: Reducer
    broadcast_buffers: bool
    module: Module
    #: Whether the next training forward pass broadcasts the buffers.
    require_forward_param_sync: bool

    def __init__(
        self,
        module: Module,
        *,
        broadcast_buffers: bool = True,
        broadcast_parameters: bool = True,
        bucket_cap_mb: float | None = None,
        device_ids: Sequence[object] | None = None,
        output_device: object = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        bucket_size: int = 10,
        use_bucket: bool = True,
    ) -> None:
        refuse_while_recording(_OP, "compares and copies the ranks' parameters")
        if not isinstance(module, Module):
            raise TypeError(f"{_OP}: expected a Module, not {type(module).__name__}.")
        if bucket_cap_mb is not None and not bucket_cap_mb > 0:
            raise ValueError(f"{_OP}: bucket_cap_mb must be positive, not {bucket_cap_mb!r}.")
        options = f"{broadcast_buffers=}, {broadcast_parameters=}, {bucket_cap_mb=}"
        _check_same_module(module, options, broadcast_buffers)

        if broadcast_parameters:
            broadcast_in_buckets(f"{_OP}'s parameters", list(module.parameters()))
        if broadcast_buffers:
            broadcast(f"{_OP}'s buffers", list(module.buffers()))
        bucket_bytes = None if bucket_cap_mb is None else bucket_cap_mb * 2**20
        self._wrap(module, broadcast_buffers, Reducer(counters.next_ddp_name(), bucket_bytes))

    def _wrap(self, module: Module, broadcast_buffers: bool, reducer: Reducer) -> None:
        object.__setattr__(self, "__dict__", vars(module))
        wrapped_modules[id(module)] = module
        self.module, self.broadcast_buffers, self._replicas = module, broadcast_buffers, reducer
        self.require_forward_param_sync = True
        reducer.adopt(list(module.parameters()), from_others=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The hooks, and any `forward` in the shared `__dict__`, belong to the module and run there.
        return type(self).forward(self, *args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if not state.grad_enabled or state.is_recomputing:
            return self.module(*args, **kwargs)
        self._replicas.adopt(list(self.module.parameters()))
        begin = functools.partial(self._begin_step, self.module.training)
        perform(Task("begin data-parallel step", begin, Effect.ALWAYS))
        with self._replicas.forward_pass():
            return self.module(*args, **kwargs)

    def _begin_step(self, is_training: bool) -> None:
        # Ranks may record a graph at different times, so only its replays count.
        if state.executor.is_dry_run or not is_training:
            return
        # Buffers are broadcast once per synchronised step, however many passes a rank accumulates.
        is_due = self.require_forward_param_sync
        self.require_forward_param_sync = self.require_backward_grad_sync
        if self.require_backward_grad_sync:
            self._replicas.epoch += 1
        if is_due and self.broadcast_buffers and world.size > 1:
            broadcast(f"{_OP}'s buffers", list(self.module.buffers()))

    @property
    def require_backward_grad_sync(self) -> bool:
        """False inside `no_sync`. Setting it to False has the same effect as that block."""
        return self._replicas.requires_sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._replicas.requires_sync = bool(value)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep the gradients of the forward passes inside on this rank, until the next average.

        >>> model = flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(2, 1))
        >>> with model.no_sync():
        ...     model(flow.ones(2)).backward()
        >>> model(flow.ones(2)).backward()
        >>> model.bias.grad.tolist()
        [2.0]
        """
        previous, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = previous

    # Delegation to the module, whose class may define or override these

    def __getattr__(self, name: str) -> Any:
        if name in DistributedDataParallel.__slots__ or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*DistributedDataParallel.__slots__, "require_backward_grad_sync"):
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return operator.getitem(cast(Any, self.module), key)

    def __iter__(self) -> Iterator[Any]:
        return iter(cast(Any, self.module))

    def __len__(self) -> int:
        return len(cast(Any, self.module))

    def __bool__(self) -> bool:
        return True

    def _unwrapped(self) -> Module:
        return self.module._unwrapped()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Module]]:
        return self.module.named_modules(*args, **kwargs)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        self.module.apply(fn)
        return self

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def state_dict(self, *args: Any, **options: Any) -> dict[str, Any]:
        return self.module.state_dict(*args, **options)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.module!r})"

    # Copying and pickling, which never communicate

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        result._wrap(self.module, self.broadcast_buffers, self._replicas)
        return result

    def __getstate__(self) -> tuple[Module, bool, str, float | None]:
        return self.module, self.broadcast_buffers, self._replicas.name, self._replicas.bucket_bytes

    def __setstate__(self, saved: tuple[Module, bool, str, float | None]) -> None:
        module, broadcast_buffers, name, bucket_bytes = saved
        self._wrap(module, broadcast_buffers, Reducer(counters.next_ddp_name(name), bucket_bytes))


def _check_same_module(module: Module, options: str, with_buffers: bool) -> None:
    """Raise on every rank unless all have the same local tensors."""
    tensors = [*module.named_parameters(), *(module.named_buffers() if with_buffers else ())]
    descriptions = [
        f"{name}: {t.dtype} {t._spec.shape} on {t._spec.layout.device.type}"
        + " (global)" * t.is_global
        + " (requires grad)" * t.requires_grad
        + ("" if t._spec.is_contiguous else f" with strides {t._spec.strides}")
        for name, t in tensors
    ]
    advice = "wrap the same module, with the same options"
    check_ranks_alike(_OP, [options, *descriptions], "modules", advice)
    for name, tensor in tensors:
        require_local(tensor._spec, name)
