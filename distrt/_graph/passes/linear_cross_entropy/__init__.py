"""The pass that runs a linear layer and the cross-entropy of its logits a chunk at a time.

The full logits are then never stored. The pass applies when nothing else reads the logits or their
gradient. Each rank decides alone, so the pass neither removes nor adds a transfer.
"""

from __future__ import annotations

from distrt._graph.passes.linear_cross_entropy.matcher import Match, find_match
from distrt._graph.passes.linear_cross_entropy.rewriter import rewrite
from distrt._graph.program import Program
from distrt._ops.losses.chunks import rows_per_chunk
from distrt._ops.losses.logits import CrossEntropy, CrossEntropyBlocks

#: With fewer logits than this on a rank, the chunked kernels' own overhead outweighs their gain.
MIN_LOGITS = 1 << 18
#: If backward has to compute the logits again, they must be larger than this many chunks.
_CHUNKS_WORTH_A_PRODUCT = 4


def fuse_linear_cross_entropy(program: Program) -> None:
    for instruction in list(program.instructions):
        source = instruction.task.source
        if source is not None and isinstance(source[0], CrossEntropy | CrossEntropyBlocks):
            match = find_match(program, instruction, MIN_LOGITS)
            if match is not None and _saves_memory(match):
                rewrite(program, match)


def _saves_memory(match: Match) -> bool:
    layer, samples = match.layer, match.rows.size
    # The chunked form holds a second copy of the input's gradient and of the weight's.
    if match.backward and samples * layer.classes < (samples + layer.classes) * layer.features:
        return False
    if match.computes_gradients_early:
        # Even a single chunk saves an array, since its gradient overwrites it.
        return True
    chunk = rows_per_chunk(layer.backend.device.type, samples, layer.classes)
    return samples > chunk * (_CHUNKS_WORTH_A_PRODUCT if match.backward else 1)
