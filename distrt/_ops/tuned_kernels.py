"""Which ops have a tuned kernel, on which device. Importing this fills the kernel registry.

To add a kernel, write a factory `(op, ctx) -> kernel | None` in `_backends/cpu/tuned/` or
`_backends/cuda/tuned/`, and register it here as "module.function". An op without an entry, or
whose factory returns None, runs its plain formula.
"""

import functools

from distrt._backends.registry import CAST, registry
from distrt._core.dispatch.value_checks import CheckBounds
from distrt._ops.attention.primitives import Attention, AttentionBackward, AttentionDropoutMask
from distrt._ops.conversion import Contiguous
from distrt._ops.creation.distributions import BernoulliScalar, Normal, Uniform
from distrt._ops.creation.sampling import Bernoulli
from distrt._ops.dropout import Dropout
from distrt._ops.elementwise.arithmetic import Add, Pow
from distrt._ops.elementwise.nonlinearities import Gelu, GeluBackward
from distrt._ops.elementwise.rectifier import Relu, ReluBackward
from distrt._ops.embedding import Embedding, EmbeddingBackward
from distrt._ops.losses.logits import CrossEntropy, CrossEntropyBackward, CrossEntropyBlocks
from distrt._ops.normalization.norms import LayerNorm, NormBackward, RmsNorm
from distrt._ops.normalization.softmaxes import (
    LogSoftmax,
    LogSoftmaxBackward,
    Softmax,
    SoftmaxBackward,
)
from distrt._ops.optimizer_steps import (
    AdagradStep,
    AdamStep,
    ClipGradValue,
    CountSteps,
    RmspropStep,
    ScaleGrad,
    SgdStep,
)
from distrt._ops.products.contraction import Contract
from distrt._ops.products.grouped import GroupedMmBatch
from distrt._ops.products.linear import Linear
from distrt._ops.products.matrices import Addmm, Addmv, Baddbmm, Bmm, Dot, Matmul, Mm, Mv
from distrt._ops.reductions.sums import Sum, SumBackward
from distrt._ops.shaping.pieces import Cat
from distrt._ops.shaping.views import Reshape
from distrt._ops.spatial.average_pooling import AveragePool
from distrt._ops.spatial.batch_norm_ops import (
    BatchNorm,
    BatchNormBackward,
    BatchNormBackwardElemt,
    BatchNormBackwardReduce,
    BatchNormElemt,
)
from distrt._ops.spatial.batch_statistics import (
    BatchNormGatherStats,
    BatchNormStats,
    RunningStatistics,
)
from distrt._ops.spatial.convolution_ops import (
    Convolution,
    ConvolutionBackwardWeight,
    TransposedConvolution,
)
from distrt._ops.spatial.max_pooling import MaxPool, MaxPoolBackward
from distrt._ops.total_norm import PartialNorm

register, register_foreach = registry.register, registry.register_foreach
register_fusion = registry.register_fusion

# Products
register(Addmm, Contract, Linear, Matmul, Mm, cpu="matmul.product", cuda="matmul.product")
register(Addmv, Baddbmm, Bmm, Dot, GroupedMmBatch, Mv, cuda="matmul.product")

# Convolution and pooling
register(Convolution, cpu="convolution.forward", cuda="convolution.forward")
register(TransposedConvolution, cpu="convolution.transposed", cuda="convolution.transposed")
register(ConvolutionBackwardWeight, cpu="convolution.weight", cuda="convolution.weight")
register(AveragePool, cpu="pools.average_pool", cuda="pools.average_pool")
register(MaxPool, cpu="pools.max_pool", cuda="pools.max_pool")
register(MaxPoolBackward, cpu="pools.max_pool_backward", cuda="pools.max_pool_backward")

# Batch norm
register(BatchNorm, BatchNormElemt, cpu="batch_norm.forward", cuda="batch_norm.forward")
register(BatchNormBackward, cpu="batch_norm.backward", cuda="batch_norm.backward")
register(BatchNormStats, cpu="batch_norm.stats", cuda="batch_norm.stats")
register(BatchNormGatherStats, cuda="batch_norm.gather_stats")
register(RunningStatistics, cuda="batch_norm.running_statistics")
register(
    BatchNormBackwardReduce, cpu="batch_norm.backward_reduce", cuda="batch_norm.backward_reduce"
)
register(BatchNormBackwardElemt, cpu="batch_norm.backward_elemt", cuda="batch_norm.backward_elemt")

# Other norms, attention and embeddings
register(LayerNorm, cpu="norms.layer_norm", cuda="norms.layer_norm")
register(RmsNorm, cpu="norms.rms_norm", cuda="norms.rms_norm")
register(NormBackward, cpu="norms.backward", cuda="norms.backward")
register(Attention, cpu="attention.forward", cuda="attention.forward")
register(AttentionBackward, cpu="attention.backward", cuda="attention.backward")
register(Embedding, cuda="embedding.forward")
register(EmbeddingBackward, cpu="embedding.backward", cuda="embedding.backward")

# Softmax and cross-entropy
register(Softmax, cpu="softmax.softmax", cuda="softmax.softmax")
register(LogSoftmax, cpu="softmax.log_softmax", cuda="softmax.log_softmax")
register(SoftmaxBackward, cpu="softmax.softmax_backward", cuda="softmax.softmax_backward")
register(
    LogSoftmaxBackward, cpu="softmax.log_softmax_backward", cuda="softmax.log_softmax_backward"
)
register(CrossEntropy, cpu="softmax.cross_entropy", cuda="softmax.cross_entropy")
register(
    CrossEntropyBlocks, cpu="softmax.cross_entropy_blocks", cuda="softmax.cross_entropy_blocks"
)
register(
    CrossEntropyBackward,
    cpu="softmax.cross_entropy_backward",
    cuda="softmax.cross_entropy_backward",
)

# Random numbers
register(Dropout, cpu="dropout.dropout", cuda="random.dropout")
register(AttentionDropoutMask, cpu="dropout.attention_mask", cuda="random.attention_mask")
register(Bernoulli, cuda="random.bernoulli")
register(BernoulliScalar, cuda="random.bernoulli_scalar")
register(Normal, cuda="random.normal")
register(Uniform, cuda="random.uniform")

# Copies, sums and value checks. Other elementwise ops get kernels generated from their formulas.
register(Pow, cuda="pointwise.power")
register(Cat, cuda="pointwise.cat")
register(Contiguous, cuda="pointwise.contiguous")
register(Reshape, cuda="pointwise.reshape")
register(Sum, cuda="reductions.sum_over_dims")
register(SumBackward, cuda="reductions.sum_backward")
register(CheckBounds, cuda="checks.check_bounds")

# Optimizer steps and gradient clipping
register(AdamStep, cpu="optimizers.adam")
register(SgdStep, cpu="optimizers.sgd")
register(PartialNorm, cuda="multi_tensor.partial_norm")
register_foreach(AdagradStep, cuda="multi_tensor.adagrad")
register_foreach(AdamStep, cuda="multi_tensor.adam")
register_foreach(RmspropStep, cuda="multi_tensor.rmsprop")
register_foreach(SgdStep, cuda="multi_tensor.sgd")
register_foreach(ClipGradValue, cuda="multi_tensor.clip_grad_value")
register_foreach(CountSteps, cuda="multi_tensor.count_steps")
register_foreach(ScaleGrad, cuda="multi_tensor.scale_grad")

# Batch norm with the residual sum and the ReLU after it. Longer chains must come first.
_FORWARD, _BACKWARD = "batch_norm.fused_forward", "batch_norm.fused_backward"
register_fusion(Add, ReluBackward, BatchNormBackward, cpu=_BACKWARD, cuda=_BACKWARD)
register_fusion(ReluBackward, BatchNormBackward, cpu=_BACKWARD, cuda=_BACKWARD)
for _norm in BatchNorm, BatchNormElemt:
    register_fusion(_norm, Add, Relu, cpu=_FORWARD, cuda=_FORWARD)
    register_fusion(_norm, Relu, cpu=_FORWARD, cuda=_FORWARD)

# Products with an epilogue. Delaying a product would keep its operands in memory for longer, and
# one of them may be as large as the logits' gradient.
_register_epilogue = functools.partial(register_fusion, may_delay=False)
_register_epilogue(Contract, CAST, siblings=[Sum], cuda="epilogues.weight_gradient")
_register_epilogue(Contract, CAST, cpu="matmul.weight_gradient", cuda="epilogues.weight_gradient")
_register_epilogue(Contract, siblings=[Sum], cuda="epilogues.weight_gradient")
_register_epilogue(Contract, GeluBackward, cuda="epilogues.gelu_backward")
for _product in Addmm, Contract, Linear, Matmul, Mm:
    _register_epilogue(_product, Add, cuda="epilogues.add")
    _register_epilogue(_product, Gelu, cuda="epilogues.gelu")
    _register_epilogue(_product, Relu, cuda="epilogues.relu")
