"""Which modules a graph holds, and the settings that each has in it."""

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
    """A module's settings in one graph, from `module.to(GraphModule)`. Eager use ignores them.

    The graph is the one whose method makes that call, or else the only one that holds the module.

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
    _role: ModuleSettings

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("GraphModule: a graph makes these. Call module.to(GraphModule) instead.")

    @classmethod
    def _of(cls, module: Module) -> GraphModule:
        handle = object.__new__(cls)
        handle._module, handle._role = module, ModuleSettings()
        return handle

    def set_stage(self, stage_id: int, placement: Placement | None = None) -> None:
        """Make the module part of a pipeline's stage. Stages run in the order of their ids.

        Its global inputs are moved to `placement`, which by default is that of its parameters.
        With gradient accumulation, the stages work on different micro-batches at once.
        """
        if not isinstance(stage_id, int) or isinstance(stage_id, bool) or stage_id < 0:
            raise ValueError(f"set_stage: stage_id must be an integer from 0 on, not {stage_id!r}.")
        if placement is not None and not isinstance(placement, Placement):
            raise TypeError(f"set_stage: placement must be a flow.placement, not {placement!r}.")
        self._role = self._role._replace(stage_id=stage_id, placement=placement)

    @property
    def stage_id(self) -> int | None:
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
    """The base of `Graph`."""

    _graph_modules: list[GraphModule]

    def _start_holding(self) -> None:
        """Lets `handle_of` find this graph. A copy keeps the settings that it came with."""
        vars(self).setdefault("_graph_modules", [])
        _graphs[id(self)] = self

    def _named_modules(self) -> dict[str, Module]:
        """Those that are attributes, or are in an attribute's list, tuple or dict."""
        found: dict[str, Module] = {}
        for name, value in vars(self).items():
            if isinstance(value, list | tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found |= {f"{name}.{key}": item for key, item in items if isinstance(item, Module)}
            elif isinstance(value, Module):
                found[name] = value
        return found

    def _modules(self) -> list[Module]:
        """At every depth. This is `Module.modules` without the cost of their paths."""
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
    """A graph's modules are the user's own objects, and other graphs may hold them too."""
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
