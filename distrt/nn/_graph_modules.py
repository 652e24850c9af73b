"""`GraphModule`, which holds a module's settings in one graph, and the lookup of that graph."""

from __future__ import annotations

import gc
import sys
import weakref
from types import FrameType

from distrt._core.state import state
from distrt._layout.placement import Placement
from distrt.nn._graph_stages import ModuleSettings
from distrt.nn._module import Module


class GraphModule:
    """A module's pipeline stage and recomputation setting in one graph.

    Get one with `module.to(GraphModule)`. It belongs to the graph whose method makes that call,
    or else to the only graph that holds the module. Eager use of the module ignores the settings.

    Raises:
        TypeError: If the class is called directly.
        RuntimeError: From `module.to(GraphModule)`, if it is called inside `build`, or outside a
            graph's methods when not exactly one graph holds the module.

    Example:
        >>> class Step(flow.nn.Graph):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = flow.nn.Linear(2, 2)
        ...         handle = self.layer.to(flow.nn.graph.GraphModule)
        ...         handle.set_stage(0, flow.placement("cpu", [0]))
        ...         handle.activation_checkpointing = True
        >>> step = Step()
        >>> step.layer.to(flow.nn.graph.GraphModule).stage_id
        0
    """

    __slots__ = ("_module", "_role")
    _module: Module
    #: Stored pickles use this name.
    _role: ModuleSettings

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("GraphModule: a graph makes these. Call module.to(GraphModule) instead.")

    @classmethod
    def _of(cls, module: Module) -> GraphModule:
        handle = object.__new__(cls)
        handle._module, handle._role = module, ModuleSettings()
        return handle

    def set_stage(self, stage_id: int, placement: Placement | None = None) -> None:
        """Assign the module to a pipeline stage.

        With gradient accumulation, the stages work on different micro-batches at once.

        Args:
            stage_id: The stage's number, from 0. Stages run in the order of their numbers.
            placement: Where the module's global inputs are moved. The default is the placement
                of its parameters.

        Raises:
            ValueError: If `stage_id` is not a non-negative integer.
            TypeError: If `placement` is not a `flow.placement`.

        Example:
            >>> graph = flow.nn.Graph()
            >>> graph.layer = flow.nn.Linear(2, 2)
            >>> graph.layer.to(flow.nn.graph.GraphModule).set_stage(1, flow.placement("cpu", [0]))
        """
        if not isinstance(stage_id, int) or isinstance(stage_id, bool) or stage_id < 0:
            raise ValueError(f"set_stage: stage_id must be an integer from 0 on, not {stage_id!r}.")
        if placement is not None and not isinstance(placement, Placement):
            raise TypeError(f"set_stage: placement must be a flow.placement, not {placement!r}.")
        self._role = self._role._replace(stage_id=stage_id, placement=placement)

    @property
    def stage_id(self) -> int | None:
        """The module's pipeline stage, or None. Assigning to it keeps the placement."""
        return self._role.stage_id

    @stage_id.setter
    def stage_id(self, value: int) -> None:
        self.set_stage(value, self._role.placement)

    @property
    def activation_checkpointing(self) -> bool:
        """Whether backward runs the module's forward again, in place of keeping its activations."""
        return self._role.is_recomputed

    @activation_checkpointing.setter
    def activation_checkpointing(self, value: bool) -> None:
        if not isinstance(value, bool):
            raise TypeError(f"activation_checkpointing must be True or False, not {value!r}.")
        self._role = self._role._replace(is_recomputed=value)


class ModuleHolder:
    """The base class of `Graph`, which finds the modules among a graph's attributes."""

    _graph_modules: list[GraphModule]

    def _start_holding(self) -> None:
        """Register this graph for `handle_of`. A copy keeps the settings of its original."""
        vars(self).setdefault("_graph_modules", [])
        _graphs[id(self)] = self

    def _named_modules(self) -> dict[str, Module]:
        """Return the modules that are attributes, or are in an attribute's list, tuple or dict."""
        found: dict[str, Module] = {}
        for name, value in vars(self).items():
            if isinstance(value, list | tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{name}.{key}": item for key, item in items if isinstance(item, Module)}
            elif isinstance(value, Module):
                found[name] = value
        return found

    def _modules(self) -> list[Module]:
        """Return the modules at every depth, like `Module.modules` but without building paths."""
        # A data-parallel wrapper shares its module's attributes, and counts as that module.
        found = list({id(vars(root)): root for root in self._named_modules().values()}.values())
        seen = {id(vars(root)) for root in found}
        for module in found:
            attributes = vars(module)
            for name in module._names().modules:
                if (child := attributes[name]) is not None and id(vars(child)) not in seen:
                    seen.add(id(vars(child)))
                    found.append(child)
        return found


_graphs: weakref.WeakValueDictionary[int, ModuleHolder] = weakref.WeakValueDictionary()


def handle_of(module: Module) -> GraphModule:
    """Implement `module.to(GraphModule)`."""
    graph = _calling_graph() or _only_graph_with(module)
    if state.executor.is_dry_run:
        raise RuntimeError("to(GraphModule): build cannot change settings. Do it in __init__.")
    if "_graph_modules" not in vars(graph):
        raise AttributeError(f"{type(graph).__name__}.__init__ must call super().__init__() first.")
    for handle in graph._graph_modules:
        if vars(handle._module) is vars(module):
            return handle
    graph._graph_modules.append(GraphModule._of(module))
    return graph._graph_modules[-1]


def _calling_graph() -> ModuleHolder | None:
    """Return the innermost graph on the stack that is running one of its methods.

    The module alone does not identify the graph, since several graphs may hold it.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if isinstance(first, ModuleHolder):
            return first
        frame = frame.f_back
    return None


def _only_graph_with(module: Module) -> ModuleHolder:
    def find() -> list[ModuleHolder]:
        return [g for g in _graphs.values() if any(vars(m) is vars(module) for m in g._modules())]

    if len(find()) > 1:
        gc.collect()
    if len(found := find()) != 1:
        raise RuntimeError(
            f"to(GraphModule): {len(found)} graphs hold this {type(module).__name__}, so it is not "
            "known whose settings are meant. Call it in a method of the graph, such as __init__."
        )
    return found[0]
