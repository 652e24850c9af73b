"""`nn.Graph`, which records a model's step once and replays it. The machinery is in `_graph`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from distrt._core.autograd.tape import Leaf, version_of
from distrt._core.distributed.local_global import to_global
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, pytree
from distrt._graph.record.bridged import Bridged
from distrt._graph.record.cache import RecordingCache, RecordingOptions
from distrt._graph.record.packing import unpack
from distrt._graph.record.recording import MicroBatch, Recording
from distrt._graph.replay.forward_backward import ForwardBackward, run_micro_batches
from distrt._graph.replay.gradients import GradientAccumulator
from distrt._graph.replay.micro_batches import Weighting, join_outputs, split_batch
from distrt._layout import dtypes
from distrt._layout.device import DEVICE_TYPES
from distrt._layout.formatting import printable
from distrt._layout.schedule import most_in_flight, schedule_for
from distrt._layout.spec import make_spec
from distrt._ops.creation.filled import filled
from distrt._ops.losses.means import warn_if_counts_differ
from distrt.nn._containers import ModuleList
from distrt.nn._forward_wrappers import without_ddp
from distrt.nn._graph_config import GraphConfig
from distrt.nn._graph_modules import GraphModule, ModuleHolder
from distrt.nn._graph_optimizers import Stepper
from distrt.nn._graph_stages import GraphStages
from distrt.nn.parallel._stages import checks_deferred
from distrt.nn.parallel._zero import enable_zero

if TYPE_CHECKING:
    from distrt._backends import Array
    from distrt._core.optimizers import OptimizerBase, Scheduler
    from distrt._layout.placement import Placement
    from distrt._layout.sbp import Sbp
    from distrt.amp import GradScaler

__all__ = ["Graph", "GraphConfig", "GraphModule"]


_Run = tuple[Recording, list[Tensor]]
#: An input, its copy in the chosen layout, and that copy's version before `build` could write.
_Moved = tuple[Tensor, Tensor, int]
_NO_STAGES = GraphStages([])
_REPLAYING: dict[str, Any] = {"grad_enabled": False, "autocast": (), "default_layout": None}
_OWN_MEAN = (
    'Otherwise use reduction="sum", and divide by the rows times the whole batch\'s count per row, '
    "passed as a 0-d tensor."
)


class Graph(ModuleHolder):
    """A computation that is recorded once per signature of its inputs, and then replayed.

    A subclass calls `super().__init__()`, assigns its modules and defines `build`. For training,
    `build` calls `backward()`, and each call of the graph steps the optimizers once. The Python
    code in `build` runs only while it is recorded, which happens again when a Python value that it
    reads has changed. `print(graph)` lists the instructions.

    Attributes:
        config: The graph's `GraphConfig`: autocast, gradient accumulation, ZeRO and automatic
            layouts.

    Example:
        >>> class Train(flow.nn.Graph):
        ...     def __init__(self, model):
        ...         super().__init__()
        ...         self.model = model
        ...         self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
        ...
        ...     def build(self, x):
        ...         loss = self.model(x).square().mean()
        ...         loss.backward()
        ...         return loss
        >>> step, x = Train(flow.nn.Linear(3, 1)), flow.ones(4, 3)
        >>> step(x).item() > step(x).item()
        True
    """

    _recordings: RecordingCache
    _stepper: Stepper
    #: The settings, modules and optimizers with which ZeRO was last applied.
    _zero_applied: object
    _has_warned_of_counts = False
    #: Whether `enable_auto_parallel` has searched, and the layout that it chose for the inputs.
    _has_searched = False
    _input_sbp: tuple[Placement, tuple[Sbp, ...]] | None = None

    def __init__(self) -> None:
        self.config = GraphConfig()
        self._optimizers: dict[OptimizerBase, Scheduler | None] = {}
        self._scaler: GradScaler | None = None
        self._reset_recordings()

    def _reset_recordings(self) -> None:
        recordings = RecordingCache()
        own = vars(self)
        own.update(_recordings=recordings, _stepper=Stepper(recordings.pools), _zero_applied=None)
        self._start_holding()

    def _build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f'{type(self).__name__} does not define "build".')

    #: The computation. It takes and returns tensors, also inside lists, tuples and dicts.
    build: Callable[..., Any] = _build

    def add_optimizer(self, optim: OptimizerBase, lr_sch: Scheduler | None = None) -> None:
        """Step an optimizer, and then its scheduler, at the end of each call.

        The graph also clears the optimizer's gradients, so `build` only calls `backward()`.

        Args:
            optim: The optimizer. A graph may have several.
            lr_sch: A learning-rate scheduler for `optim`.

        Raises:
            TypeError: If `optim` is not an optimizer.
            ValueError: If `optim` was added before, or `lr_sch` belongs to another optimizer or
                needs a metric, as `ReduceLROnPlateau` does.

        Example:
            >>> optimizer = flow.optim.SGD(flow.nn.Linear(2, 2).parameters(), lr=0.1)
            >>> scheduler = flow.optim.lr_scheduler.StepLR(optimizer, step_size=10)
            >>> flow.nn.Graph().add_optimizer(optimizer, scheduler)
        """
        if not hasattr(optim, "param_groups"):
            raise TypeError(f"add_optimizer: expected an optimizer, not {type(optim).__name__}.")
        if lr_sch is not None and lr_sch.optimizer is not optim:
            raise ValueError("add_optimizer: the schedule belongs to another optimizer.")
        if getattr(lr_sch, "_needs_metric", False):
            raise ValueError(
                f"add_optimizer: {type(lr_sch).__name__} needs a metric. Add the optimizer alone, "
                "and call the scheduler's step(metric) between the graph's calls."
            )
        if optim in self._optimizers:
            raise ValueError("add_optimizer: this optimizer has already been added.")
        self._optimizers[optim] = lr_sch

    def set_grad_scaler(self, grad_scaler: GradScaler) -> None:
        """Scale the loss, unscale the gradients, and skip the steps that overflow.

        `build` does not call the scaler, and sees unscaled gradients after `backward()`.

        Args:
            grad_scaler: A `flow.amp.GradScaler` or `flow.amp.StaticGradScaler`.

        Raises:
            TypeError: If `grad_scaler` is not a gradient scaler.

        Example:
            >>> flow.nn.Graph().set_grad_scaler(flow.amp.GradScaler())
        """
        if not hasattr(grad_scaler, "unscale_"):
            raise TypeError(
                f"set_grad_scaler: expected a GradScaler, not {type(grad_scaler).__name__}."
            )
        self._scaler = grad_scaler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Replay `build`, recording it first if necessary, and then step the optimizers.

        Args:
            *args: The arguments of `build`: tensors and plain values, also inside lists, tuples,
                dicts and dataclasses. A new shape, dtype, layout or plain value is recorded anew.
                If the graph holds a module from `from_torch`, PyTorch's tensors are converted.
            **kwargs: Keyword arguments of the same kinds.

        Returns:
            What `build` returns, with tensors that own their memory and do not require grad.
            It may also return an object that holds tensors, of which each call gives a new copy.
            With gradient accumulation, the micro-batches' tensors are joined along dimension 0.

        Raises:
            TypeError: If `build` takes or returns any other kind of object.
            RuntimeError: If `build` does what a replay cannot repeat, such as reading a tensor's
                values, or if the graph has an optimizer and `build` does not call `backward()`.
        """
        if "_recordings" not in vars(self):
            raise AttributeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        if state.executor.is_dry_run:
            raise RuntimeError("nn.Graph: a graph cannot be called inside another's build.")
        moved: list[_Moved] = []
        if self.config._auto_parallel:
            args, kwargs = self._auto_parallel((args, kwargs), moved)
        self._apply_zero()
        graph_stages = self._stages()
        options = self._recording_options(graph_stages)
        if options.bridge is not None:
            args, kwargs = options.bridge._import_tensors((args, kwargs))
        batches = split_batch((args, kwargs), self._micro_batches)
        with checks_deferred(graph_stages.stages) if options.stages else nullcontext():
            runs = self._find_recordings(graph_stages, [each for each, _ in batches], options)
            with override(**_REPLAYING):
                returned, assigned = self._replay(runs, [share for _, share in batches], options)
        with override(**_REPLAYING):
            self._recordings.attributes.write(unpack(assigned[-1]))
            for given, copy, version in moved:
                if version_of(copy) != version:
                    given.copy_(copy)
            self._stepper.step()
            return unpack(join_outputs(returned))

    def _stages(self) -> GraphStages:
        module_settings = [(each._module, each._role) for each in self._graph_modules]
        return GraphStages(module_settings) if module_settings else _NO_STAGES

    def _auto_parallel(self, arguments: tuple[Any, dict[str, Any]], moved: list[_Moved]) -> Any:
        """Return the arguments in the layout that the search chooses in the first call.

        The tensors that had another layout are added to `moved`.
        """
        if not self._has_searched:
            # Imported here, since the search stands on `nn`.
            from distrt.auto._graph import lay_out

            def build(*args: Any, **kwargs: Any) -> Any:
                with self._stages().applied():
                    return self.build(*args, **kwargs)

            options = self._recording_options(self._stages())
            if options.bridge is not None:
                arguments = options.bridge._import_tensors(arguments)
            (first, _), *others = split_batch(arguments, self._micro_batches)
            model, optimizers = ModuleList(self._named_modules().values()), list(self._optimizers)
            with override(autocast=options.modes["autocast"]):
                chosen = lay_out(
                    model, optimizers, build, first, 1 + len(others), self.config._zero
                )
            self._has_searched, self._input_sbp = True, chosen
        if self._input_sbp is None:
            return arguments
        mesh, sbp = self._input_sbp
        dims = 1 + max(entry._dim or 0 for entry in sbp)

        def move(tensor: Tensor) -> Tensor:
            layout = tensor._spec.layout
            if tensor.ndim < dims or layout.placement != mesh or layout.sbp == sbp:
                return tensor
            copy = to_global(tensor, sbp=sbp)
            moved.append((tensor, copy, version_of(copy)))
            return copy

        return pytree.map_tensors(arguments, move)

    def _apply_zero(self) -> None:
        zero = self.config._zero
        if zero is None and self._zero_applied is not None:
            raise RuntimeError(
                "nn.Graph: ZeRO cannot be switched off once a call has sharded the state. Enable "
                "it again, or load the graph's state dict into a new model and optimizer."
            )
        if zero is not None:
            modules, optimizers = list(self._named_modules().values()), list(self._optimizers)
            nbytes = self.config._prefetch_bytes
            if self._zero_applied != (zero, nbytes, modules, optimizers):
                enable_zero(ModuleList(modules), optimizers, *zero, prefetch_bytes=nbytes)
                self._zero_applied = (zero, nbytes, modules, optimizers)

    def _find_recordings(
        self, graph_stages: GraphStages, batches: list[Any], options: RecordingOptions
    ) -> list[_Run]:
        def build(*args: Any, **kwargs: Any) -> Any:
            with graph_stages.applied():
                return self._checked_build(*args, **kwargs)

        runs = self._recordings.find(build, batches, options)
        if self._optimizers and not all(recording.has_backward for recording, _ in runs):
            raise RuntimeError("nn.Graph: with an optimizer, build must call backward().")
        last = runs[-1][0]
        has_training_options = self._scaler is not None or self.config._accumulation_steps > 1
        if has_training_options and last.has_backward and not self._optimizers:
            warnings.warn(
                "nn.Graph: gradient accumulation and the gradient scaler have no effect in a graph "
                "without an optimizer. Call add_optimizer.",
                stacklevel=3,
            )
        if any(r is not last and r.writes_gradients and r.leaves - last.leaves for r, _ in runs):
            raise RuntimeError(
                "nn.Graph: build changes gradients after backward(), as clipping does, and would "
                "miss those of the parameters that the last micro-batch does not use. Use a batch "
                "size that the accumulation steps divide."
            )
        if len(runs) > 1 and self._recordings.attributes.assigned:
            holder, name = self._recordings.attributes.assigned[0]
            raise RuntimeError(
                f"nn.Graph: build assigns a tensor to {type(holder).__name__}.{name}, which cannot "
                "be combined with gradient accumulation. Write it in place, with copy_."
            )
        return runs

    @property
    def _micro_batches(self) -> int:
        return self.config._accumulation_steps if self._optimizers else 1

    def _replay(
        self, runs: list[_Run], shares: list[float], options: RecordingOptions
    ) -> list[Any]:
        """Run everything before the step. Returns the micro-batches' results and assignments."""
        schedule = schedule_for(options.stages, len(runs)) if options.stages else []
        if schedule and not all(recording.may_overlap for recording, _ in runs):
            schedule = []
            warnings.warn(
                "nn.Graph: build writes to a parameter or a buffer that its backward pass or "
                "another stage uses, so the micro-batches run one after another.",
                stacklevel=3,
            )
        slots = most_in_flight(schedule) if schedule else 1
        scaler = self._scaler if self._optimizers else None
        stepper = self._stepper
        stepper.begin(self._optimizers, scaler)
        adjust = None if scaler is None else self._unscaler(scaler)
        samples = [recording.samples for recording, _ in runs if recording.samples]
        if samples:
            shares = [each / sum(samples) for each in samples]
        gradients = GradientAccumulator(adjust, stepper.transient_leaves(), sum(samples) or None)
        shared: dict[ForwardBackward, list[Array]] = {}
        coroutines = []
        for number, ((recording, inputs), share) in enumerate(zip(runs, shares, strict=True)):
            seed_scales = [filled(spec, share) for spec in recording.seed_scales]
            if scaler is not None:
                seed_scales = [scaler.scale(scale).to(scale.dtype) for scale in seed_scales]
            micro_batch = MicroBatch(number == len(runs) - 1, number % slots, gradients, shared)
            coroutines.append(recording.begin(inputs, seed_scales, micro_batch))
        with stepper.collecting_gradients():
            endings = run_micro_batches(coroutines, schedule)
            gradients.finish()
        if not (samples or self._has_warned_of_counts) and len(gradients.counts) == len(runs):
            self._has_warned_of_counts = warn_if_counts_differ(
                "nn.Graph", gradients.counts, shares, _OWN_MEAN
            )
        stepper.unscale()
        return list(zip(*(end() for end in endings), strict=True))

    def _unscaler(self, scaler: GradScaler) -> Callable[[Leaf, Tensor], Tensor]:
        """Return a function that unscales the gradients of leaves which no optimizer steps."""
        stepped = self._stepper.leaves()

        def unscale(leaf: Leaf, grad: Tensor) -> Tensor:
            if leaf in stepped:
                return grad
            one = filled(make_spec((), dtypes.float32, grad._spec.layout.replicated()), 1)
            return grad * (1 / scaler.scale(one))

        return unscale

    def _recording_options(self, graph_stages: GraphStages) -> RecordingOptions:
        low, trains = self.config._low_precision, bool(self._optimizers)
        modes = {
            "autocast": tuple((on, low) for on in DEVICE_TYPES) if low else state.autocast,
            "grad_enabled": state.grad_enabled or trains,
            "default_layout": state.default_layout,
        }
        scales_seeds = trains and (self._scaler is not None or self._micro_batches > 1)
        stages = graph_stages.pipeline() if self._micro_batches > 1 else ()
        weighting = Weighting.COUNTS if self._micro_batches > 1 else Weighting.NONE
        modules = self._modules()
        bridged = [each for each in map(without_ddp, modules) if isinstance(each, Bridged)]
        holders = [self, *modules, *(each._torch_module for each in bridged)]
        bridge = bridged[0] if bridged else None
        return RecordingOptions(
            holders, bridge, modes, scales_seeds, weighting, stages, graph_stages.key
        )

    def _checked_build(self, /, *args: Any, **kwargs: Any) -> Any:
        def members() -> list[object]:
            return [
                (module, list(module._buffers), [id(p) for p in module._parameters.values()])
                for module in self._modules()
            ]

        before = members()
        returned = self.build(*args, **kwargs)
        if members() != before:
            raise RuntimeError(
                "nn.Graph: build adds or replaces modules or parameters, or registers buffers. "
                "Make them first; for a model that does so lazily, call it once eagerly."
            )
        return returned

    def _parts(self) -> dict[str, Any]:
        """Return the objects that have state, by their names in the state dict."""
        parts: dict[str, Any] = self._named_modules()
        for number, (optimizer, schedule) in enumerate(self._optimizers.items()):
            parts |= {f"optimizer.{number}": optimizer, f"schedule.{number}": schedule}
        parts["scaler.0"] = self._scaler
        return {name: part for name, part in parts.items() if part is not None}

    def _parts_to_load(self) -> dict[str, Any]:
        """Apply ZeRO before loading, so that no rank ever holds the whole state."""
        parameters = ModuleList(self._named_modules().values()).parameters()
        if self.config._zero is not None and all(each.is_global for each in parameters):
            self._apply_zero()
        return self._parts()

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the modules, optimizers, schedulers and scaler.

        Returns:
            A dict of state dicts. A module's key is its attribute name, and the other keys are
            `"optimizer.N"`, `"schedule.N"` and `"scaler.0"`.

        Example:
            >>> graph = flow.nn.Graph()
            >>> graph.model = flow.nn.Linear(2, 2)
            >>> graph.add_optimizer(flow.optim.SGD(graph.model.parameters(), lr=0.1))
            >>> list(graph.state_dict())
            ['model', 'optimizer.0']
        """
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of the modules, optimizers, schedulers and scaler.

        Args:
            state_dict: What `state_dict()` returned for a graph with the same parts.

        Raises:
            RuntimeError: If the keys differ from those of this graph's `state_dict()`.
        """
        parts = self._parts_to_load()
        if parts.keys() != state_dict.keys():
            raise RuntimeError(
                f"load_state_dict: the graph has {list(parts)}, and the dict {list(state_dict)}."
            )
        for name, part in parts.items():
            part.load_state_dict(state_dict[name])

    def __getstate__(self) -> dict[str, Any]:
        # A copy has parameters of its own, so it records afresh.
        left_out = ("_recordings", "_stepper", "_zero_applied")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_recordings()

    def __repr__(self) -> str:
        """List the instructions that this rank ran in the latest call, one per line."""
        recording = self._recordings.latest() if "_recordings" in vars(self) else None
        if recording is None:
            return f"{type(self).__name__}(not recorded yet)"
        return "\n  ".join(map(printable, [f"{type(self).__name__}:", *recording.listing()]))
