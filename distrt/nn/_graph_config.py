"""`GraphConfig`, the options of an `nn.Graph`."""

from __future__ import annotations

import warnings

from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt.nn.parallel._zero import checked_config


class GraphConfig:
    """The options of a graph, available as `graph.config`. A change applies from the next call.

    Example:
        >>> graph = flow.nn.Graph()
        >>> graph.config.enable_amp(dtype=flow.bfloat16)
        >>> graph.config.set_gradient_accumulation_steps(4)
    """

    #: The ZeRO stage and the mesh axis, if ZeRO is enabled.
    _zero: tuple[int, int] | None = None
    _prefetch_bytes: int | None = None
    _auto_parallel = False

    def __init__(self) -> None:
        self._low_precision: DType | None = None
        self._accumulation_steps = 1

    def enable_amp(self, mode: bool = True, *, dtype: DType = dtypes.float16) -> None:
        """Run `build` under autocast, on every device type.

        Args:
            mode: Whether to enable it. If it is off, the caller's autocast scope applies.
            dtype: `flow.float16` or `flow.bfloat16`.

        Raises:
            ValueError: If `dtype` is another dtype.

        Example:
            >>> graph = flow.nn.Graph()
            >>> graph.build = lambda x: x @ x
            >>> graph.config.enable_amp(dtype=flow.bfloat16)
            >>> graph(flow.ones(2, 2)).dtype
            distrt.bfloat16
        """
        if not dtypes.checked("enable_amp", dtype)._is_half:
            raise ValueError(f"enable_amp: dtype must be float16 or bfloat16, not {dtype}.")
        if isinstance(mode, DType):
            warnings.warn(
                f"enable_amp: the first argument only switches autocast on, so {dtype} is used. "
                f"Write enable_amp(dtype={mode}).",
                stacklevel=2,
            )
        self._low_precision = dtype if mode else None

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Split each call's batch into micro-batches, and step once for all of them.

        The inputs are split along dimension 0. The gradients are averaged, weighted by rows, or by
        the labels that count if the loss is a mean such as `cross_entropy`'s times a constant. The
        outputs are joined, so a scalar loss returns with the shape `(value,)`. A graph without an
        optimizer ignores this option.

        Args:
            value: The number of micro-batches.

        Raises:
            ValueError: If `value` is not a positive integer.

        Example:
            >>> flow.nn.Graph().config.set_gradient_accumulation_steps(4)
        """
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise ValueError(
                f"set_gradient_accumulation_steps: value must be a positive integer, not {value!r}."
            )
        self._accumulation_steps = value

    def enable_zero(
        self,
        mode: bool = True,
        *,
        stage: int = 2,
        mesh_axis: int = 0,
        shard_min_size: int = 1024,
        shard_restore_level: int = 1,
        prefetch_bytes: int | None = None,
    ) -> None:
        """Apply `nn.parallel.enable_zero` to the modules and optimizers in the next call.

        They then stay sharded, in eager use too.

        Args:
            mode: Whether to enable it. It cannot be disabled once a call has sharded the state.
            stage: 1 shards the optimizer's state, 2 also the gradients, and 3 also the
                parameters.
            mesh_axis: The data-parallel axis of the placement's mesh.
            shard_min_size: At most 1024, and otherwise without effect. Small tensors are sharded
                too, and share their transfers.
            shard_restore_level: 1 or 2, which mean the same: ops see whole parameters.
            prefetch_bytes: As in `nn.parallel.enable_zero`.

        Raises:
            TypeError: If `mode` is not a bool, or `mesh_axis` or `prefetch_bytes` not an integer.
            ValueError: If `stage` is not 1, 2 or 3, or `prefetch_bytes` is negative.
            NotImplementedError: If `shard_min_size` or `shard_restore_level` has another value.

        Example:
            >>> flow.nn.Graph().config.enable_zero(stage=3)
        """
        if not isinstance(mode, bool):
            raise TypeError(f"enable_zero: mode must be True or False, not {mode!r}. Use stage=.")
        checked_config(stage, mesh_axis, prefetch_bytes)
        if shard_min_size not in range(1025):
            raise NotImplementedError(
                f"enable_zero: {shard_min_size=} is not supported, since small tensors are sharded "
                "too and share their transfers. Leave it out."
            )
        if shard_restore_level not in (1, 2):
            raise NotImplementedError(
                f"enable_zero: {shard_restore_level=} is not supported, since ops always see whole "
                "parameters. Leave it out."
            )
        self._zero = (stage, mesh_axis) if mode else None
        self._prefetch_bytes = prefetch_bytes

    def enable_auto_parallel(self, mode: bool = True) -> None:
        """Let the next call choose the layouts, with the search of `flow.auto.search`.

        The parameters stay on their mesh. The search chooses their sbps, the modules to recompute
        and, unless `enable_zero` has set one, the stage of ZeRO. All of that then holds in eager
        use too. Each call moves its inputs to the sbp that was chosen for them, so the outputs may
        have other sbps than without this option. A graph with local parameters ignores it.

        Args:
            mode: Whether to enable it. Disabling it leaves the modules as they are.

        Raises:
            TypeError: If `mode` is not a bool.

        Example:
            >>> flow.nn.Graph().config.enable_auto_parallel(True)
        """
        if not isinstance(mode, bool):
            raise TypeError(f"enable_auto_parallel: mode must be True or False, not {mode!r}.")
        self._auto_parallel = mode
