"""Divides a GPT into the stages of a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from distrt import nn
from distrt._core.distributed.local_global import SbpLike
from distrt._core.tensor import Tensor
from distrt._distribute import Patterns, chosen_layouts, distribute
from distrt._layout.boxes import nested_pieces
from distrt._layout.placement import Placement

if TYPE_CHECKING:
    from distrt.models._gpt import GPT


class GPTStage(nn.Module):
    """Some of a model's layers, under the names that they have there."""

    def __init__(self, model: GPT, blocks: range, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self._embed = model._embed if is_first else None
        if is_first:
            self.token_embedding = model.token_embedding
            self.position_embedding = model.position_embedding
            self.dropout = model.dropout
        self.blocks = nn.ModuleDict({str(number): model.blocks[number] for number in blocks})
        self.norm = model.norm if is_last else None
        self.head = model.head if is_last else None

    def forward(self, x: Tensor) -> Tensor:
        if self._embed is not None:
            x = self._embed(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.norm is None or self.head is None else self.head(self.norm(x))


def cut_into_stages(
    model: GPT, placements: Sequence[Placement], sbp: SbpLike | Patterns
) -> list[nn.Module]:
    if not isinstance(placements, Sequence) or not all(
        isinstance(p, Placement) for p in placements
    ):
        raise TypeError(
            f"pipeline_stages: expected a list with one placement per stage, not {placements!r}."
        )
    if not placements:
        raise ValueError("pipeline_stages: placements is empty. Give one for each stage.")
    # Bad patterns are found before anything moves.
    layouts = [chosen_layouts(model, placement, sbp) for placement in placements]
    last = len(placements) - 1
    stages: list[nn.Module] = []
    for number, blocks in enumerate(nested_pieces(len(model.blocks), [len(placements)])):
        stage = GPTStage(model, blocks, number == 0, number == last)
        head = stage.head
        if number > 0 and model.head.weight is model.token_embedding.weight:
            # Its weight stays with the first stage.
            stage.head = None
        named = [*stage.named_parameters(), *stage.named_buffers()]
        sbps = {name: layouts[number][t].sbp for name, t in named if t in layouts[number]}
        distribute(stage, placements[number], sbps)
        stage.head = head
        stages.append(stage)
    return stages
