"""`Strategy`, which holds a choice of layouts and applies it to a model."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from dataclasses import dataclass, field

from distrt._core.distributed import zero
from distrt._core.distributed.zero_gather import split_along
from distrt._core.distributed.zero_setup import ZeroConfig
from distrt._core.optimizers import OptimizerBase
from distrt._distribute import Patterns, chosen_layouts, distribute
from distrt._layout.layout import broadcast_layout, parse_layout
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, Sbp
from distrt.auto._printing import describe
from distrt.nn._module import Module
from distrt.nn.parallel._zero import checked_optimizers, enable_zero
from distrt.utils.checkpoint import checkpoint_modules

_OP = "Strategy.apply"


@dataclass
class Strategy:
    """How to lay out a model's training. `flow.auto.search` chooses one, and you may edit it.

    `print(strategy)` shows a table, and the lines that do the same without a search.

    Attributes:
        placement: The mesh.
        batch_sbp: The sbp for each tensor of a batch. A 0-d tensor has to be broadcast instead.
        sbp: The parameters' sbps, as `flow.distribute` takes them. The others are broadcast.
        zero_stage: The stage of ZeRO, or 0 for none.
        recompute: The names of the modules that backward runs again.
        zero_axis: The mesh axis along which ZeRO shards. `search` always makes it the first.
        peak_bytes: The most memory that a rank needs, as planned by the search.
        step_seconds: The planned time of a step. Editing the strategy updates neither figure.

    Example:
        >>> ranks, split = flow.placement.all("cpu"), flow.sbp.split(0)
        >>> strategy = flow.auto.Strategy(ranks, batch_sbp=(split,), zero_stage=3)
        >>> strategy.apply(flow.nn.Linear(2, 4)).weight.sbp
        (distrt.sbp.split(dim=0),)
    """

    placement: Placement
    batch_sbp: tuple[Sbp, ...]
    sbp: dict[str, tuple[Sbp, ...]] = field(default_factory=dict)
    zero_stage: int = 0
    recompute: list[str] = field(default_factory=list)
    zero_axis: int = 0
    peak_bytes: int = 0
    step_seconds: float = 0.0

    def apply(
        self, model: Module, optimizer: OptimizerBase | Sequence[OptimizerBase] | None = None
    ) -> Module:
        """Distribute `model` in place, with the ZeRO stage and recomputation. All ranks call it.

        It replaces any layouts, stage and `checkpoint_modules` setting that the model had. Under
        stage 3 the parameters go straight to their shards, and are never whole on the way.

        Args:
            model: The model that was searched, or another with the same parameter names.
            optimizer: Its optimizer or a list of them, if they exist already.

        Returns:
            `model`.

        Raises:
            TypeError: If `model` or `optimizer` has the wrong type.
            ValueError: If a field does not fit the model. The model is then unchanged.

        Example:
            >>> model = flow.nn.Linear(2, 4)
            >>> optimizer = flow.optim.AdamW(model.parameters())
            >>> strategy = flow.auto.Strategy(flow.placement.all("cpu"), (flow.sbp.split(0),))
            >>> strategy.apply(model, optimizer).weight.is_global
            True
        """
        optimizers = checked_optimizers(_OP, optimizer)
        self._check(model)
        distribute(model, self.placement, self._shards(model) if self.zero_stage == 3 else self.sbp)
        if self.zero_stage:
            enable_zero(model, optimizers, self.zero_stage, self.zero_axis)
        else:
            ZeroConfig(0, 0, 0).apply(_OP, list(filter(zero.manages, model.parameters())))
            for each in optimizers:
                each._zero_setting = None
        checkpoint_modules(model, self.recompute)
        return model

    def _check(self, model: object) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"{_OP}: expected a module, not {type(model).__name__}.")
        axes = len(parse_layout(_OP, self.placement, self.batch_sbp, None).sbp)
        if type(self.zero_stage) is not int or self.zero_stage not in range(4):
            raise ValueError(f"{_OP}: zero_stage must be 0, 1, 2 or 3, not {self.zero_stage!r}.")
        if type(self.zero_axis) is not int or self.zero_axis not in range(axes):
            raise ValueError(f"{_OP}: the mesh has no axis {self.zero_axis!r} for zero_axis.")
        names = dict(model.named_modules(remove_duplicate=False))
        if isinstance(self.recompute, str) or not names.keys() >= set(self.recompute):
            raise ValueError(
                f"{_OP}: recompute must be a list of names from model.named_modules(), not "
                f"{self.recompute!r}."
            )

    def _shards(self, model: Module) -> Patterns:
        """The sbps in which stage 3 stores the parameters."""
        layouts = chosen_layouts(model, self.placement, self.sbp)
        whole = broadcast_layout(self.placement)
        sbps = {glob.escape(n): layouts[b].sbp for n, b in model.named_buffers() if b in layouts}
        for name, parameter in model.named_parameters():
            layout = layouts.get(parameter, whole)
            if layout.sbp[self.zero_axis] is B:
                layout = split_along(parameter._spec.with_layout(layout), self.zero_axis) or layout
            sbps[glob.escape(name)] = layout.sbp
        return sbps

    def __str__(self) -> str:
        return describe(self)
