"""`bernoulli`, `multinomial` and `normal`: random ops whose parameters may be tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from distrt._backends import Array
from distrt._backends.context import KernelContext
from distrt._core.dispatch.dispatcher import apply
from distrt._core.dispatch.op import Bounds, Op, Result
from distrt._core.dispatch.plan import common_layout
from distrt._core.random import Draw, Generator, Key
from distrt._core.tensor import Tensor, alias
from distrt._core.tensor.conversion import convert
from distrt._core.tensor.mutation import write
from distrt._layout import dtypes
from distrt._layout.rule import Rule
from distrt._layout.sbp import B, split
from distrt._layout.spec import Spec, common_dtype, make_spec
from distrt._ops.arguments import broadcast_shape, integers, tensor_argument
from distrt._ops.creation.distributions import BernoulliScalar, Normal
from distrt._ops.creation.limits import number_argument
from distrt._ops.creation.options import Options, document_options, finish, new_spec
from distrt._ops.creation.philox import Bits, draw_shard
from distrt._ops.creation.random import drawn, floating, normal_parameters, redrawn


def _must_be_false(operand: int, message: str) -> list[Bounds]:
    return [Bounds(operand, range(1), message, error=RuntimeError)]


class Bernoulli(Op):
    def infer(self, p: Spec, invalid: Spec, seed: Spec, draw: Spec) -> Result:
        return Result(p.shape, floating(self.name, p).dtype)

    def rule(self, p: Spec, invalid: Spec, seed: Spec, draw: Spec) -> Rule:
        return Rule.elementwise(p.ndim, invalid.ndim)

    def bounds(self, *operands: Spec) -> list[Bounds]:
        return _must_be_false(1, "every probability must be between 0 and 1, and some are not.")

    def kernel(self, ctx: KernelContext, p: Array, invalid: Array, seed: int, draw: int) -> Array:
        key = Key(seed, draw)
        return draw_shard(ctx, ctx.outputs[0], key, "float64", lambda b: b.fractions(32)) < p


class MultinomialCheck(Op):
    """Whether each row has a weight that is negative or not finite, or too few positive ones."""

    def infer(self, weights: Spec, needed: Spec) -> Result:
        return Result(weights.shape[:-1], dtypes.bool_)

    def rule(self, weights: Spec, needed: Spec) -> Rule:
        return Rule.parse("..._->...", weights.ndim)

    def kernel(self, ctx: KernelContext, weights: Array, needed: int) -> Array:
        is_usable = (ctx.xp.isfinite(weights) & (weights >= 0)).all(axis=-1)
        return ~is_usable | ((weights > 0).sum(axis=-1) < needed)


class Multinomial(Op):
    waits_for_device = True

    count: int
    replacement: bool

    def infer(self, weights: Spec, invalid: Spec, seed: Spec, draw: Spec) -> Result:
        return Result((*weights.shape[:-1], self.count), dtypes.int64)

    def rule(self, weights: Spec, invalid: Spec, seed: Spec, draw: Spec) -> Rule:
        return Rule.parse("..._,...->..._", weights.ndim, invalid.ndim)

    def bounds(self, *operands: Spec) -> list[Bounds]:
        needed = 1 if self.replacement else self.count
        return _must_be_false(
            1, f"a row must have no inf, nan or negative weight, and at least {needed} above 0."
        )

    def kernel(
        self, ctx: KernelContext, weights: Array, invalid: Array, seed: int, draw: int
    ) -> Array:
        xp, key = ctx.xp, Key(seed, draw)
        weights = weights.astype("float64")
        if self.replacement:
            fractions = draw_shard(ctx, ctx.outputs[0], key, "float64", _fine_fractions)
            totals = xp.cumsum(weights / weights.max(axis=-1, keepdims=True), axis=-1)
            return _first_above(ctx, totals, fractions * totals[..., -1:])
        # An exponential race: each category waits for a time whose rate is its weight, and the
        # earliest ones are chosen.
        assert ctx.operands[0] is not None
        waits = -xp.log1p(-draw_shard(ctx, ctx.operands[0], key, "float64", _fine_fractions))
        times = xp.where(weights > 0, xp.log(waits) - xp.log(weights), xp.inf)
        if self.count == 1:
            return xp.argmin(times, axis=-1)[..., None]
        return xp.argsort(times, axis=-1, kind="stable")[..., : self.count].copy()


def _fine_fractions(bits: Bits) -> Array:
    return bits.fractions(52)


def _first_above(ctx: KernelContext, totals: Array, targets: Array) -> Array:
    """For each target, the first position in its row of `totals` that exceeds it, by bisection."""
    xp, length = ctx.xp, totals.shape[-1]
    found = xp.zeros(targets.shape, "int64")
    for bit in reversed(range(length.bit_length())):
        further = xp.minimum(found + (1 << bit), length)
        found = xp.where(xp.take_along_axis(totals, further - 1, -1) <= targets, further, found)
    return found


def _trials(draw: Draw, p: Tensor) -> Tensor:
    p = alias(p)
    return draw.mark(apply(Bernoulli, p, ~((p >= 0) & (p <= 1)), *draw.key))


def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with the probabilities in `input`, and otherwise zeros. A number `p` replaces them.

    >>> flow.bernoulli(flow.tensor([0.0, 1.0])).tolist()
    [0.0, 1.0]
    """
    spec = tensor_argument("bernoulli", input)._spec
    if p is not None:
        return drawn(
            "bernoulli", BernoulliScalar, spec.contiguous(), generator, _chance("bernoulli", p)
        )
    with Draw("bernoulli", generator, spec.layout) as draw:
        return _trials(draw, input)


def bernoulli_(
    input: Tensor, p: float | Tensor = 0.5, *, generator: Generator | None = None
) -> Tensor:
    """Fill with ones with probability `p`, a number or a tensor, and otherwise with zeros.

    >>> flow.zeros(2).bernoulli_(1.0).tolist()
    [1.0, 1.0]
    """
    if not isinstance(p, Tensor):
        return redrawn("bernoulli_", BernoulliScalar, input, generator, _chance("bernoulli_", p))
    with Draw("bernoulli_", generator, common_layout("bernoulli_", [input._spec, p._spec])) as draw:
        return write("bernoulli_", input, _trials(draw, p.expand(input._spec.shape)))


def _chance(op: str, p: object) -> float:
    chance = float(number_argument(op, "p", p))
    if not 0 <= chance <= 1:
        raise RuntimeError(f"{op}: the probability must be between 0 and 1, but it is {chance}.")
    return chance


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Indices drawn from each row of `input`, whose weights need not add up to 1.

    >>> flow.multinomial(flow.tensor([0.0, 5.0, 0.0]), 2, replacement=True).tolist()
    [1, 1]
    """
    spec = floating("multinomial", tensor_argument("multinomial", input)._spec)
    (count,) = integers("multinomial", (num_samples,))
    if spec.ndim not in (1, 2) or spec.shape[-1] == 0:
        raise RuntimeError(
            f"multinomial: expected one row of weights or a matrix of them, not {spec.shape}."
        )
    if count < 1 or (count > spec.shape[-1] and not replacement):
        raise RuntimeError(
            f"multinomial: cannot draw {count} samples from {spec.shape[-1]} categories "
            f"{'with' if replacement else 'without'} replacement."
        )
    # Both ops need whole rows, so the weights move once, here.
    sbp = [entry if spec.ndim == 2 and entry is split(0) else B for entry in spec.layout.sbp]
    with Draw("multinomial", generator, spec.layout) as draw:
        weights = convert("multinomial", alias(input), layout=spec.layout.with_sbp(sbp))
        invalid = apply(MultinomialCheck, weights, 1 if replacement else count)
        options = {"count": count, "replacement": bool(replacement)}
        return draw.mark(apply(Multinomial, weights, invalid, *draw.key, **options))


class ScaledNoise(Op):
    """`noise * std`, which raises if `invalid` marks a negative or NaN `std`."""

    name = "normal"

    def infer(self, noise: Spec, std: Spec, invalid: Spec) -> Result:
        return Result(noise.shape, noise.dtype)

    def rule(self, noise: Spec, std: Spec, invalid: Spec) -> Rule:
        return Rule.elementwise(noise.ndim, std.ndim, invalid.ndim)

    def bounds(self, *operands: Spec) -> list[Bounds]:
        return _must_be_false(2, "no element of std may be negative or nan, and some are.")

    def kernel(self, ctx: KernelContext, noise: Array, std: Array, invalid: Array) -> Array:
        return noise * std


@document_options
def normal(
    mean: float | Tensor = 0.0,
    std: float | Tensor = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal random numbers. `mean` and `std` are tensors that broadcast, or numbers and a `size`.

    >>> flow.normal(flow.tensor([1.0, 2.0]), 0.0).tolist()
    [1.0, 2.0]
    """
    specs = [value._spec for value in (mean, std) if isinstance(value, Tensor)]
    if not specs and size is not None:
        spec = new_spec("normal", integers("normal", (size,)), dtypes.default_float(), **options)
        parameters = normal_parameters("normal", mean, std)
        return finish(
            drawn("normal", Normal, floating("normal", spec), generator, *parameters), options
        )
    if not specs or size is not None or options:
        raise TypeError("normal: pass either a tensor as mean or std, or two numbers and a size.")

    layout = common_layout("normal", specs)
    shape = broadcast_shape("normal", *(spec.shape for spec in specs))
    layouts = [spec.layout.reduced() for spec in specs if spec.shape == shape and spec.ndim]
    spec = make_spec(shape, common_dtype(specs), layouts[0] if layouts else layout.replicated())
    deviation = normal_parameters("normal", 0, 1 if isinstance(std, Tensor) else std)
    with Draw("normal", generator, layout) as draw:
        noise = draw.mark(apply(Normal, *draw.key, *deviation, spec=floating("normal", spec)))
        if isinstance(std, Tensor):
            noise = apply(ScaledNoise, noise, alias(std), ~(std >= 0))
        return noise + (alias(mean) if isinstance(mean, Tensor) else mean)


def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """The softmax, at temperature `tau`, of `logits` plus Gumbel noise. `eps` has no effect.

    With `hard`, the result is one-hot but has the gradient of that softmax.

    >>> flow.nn.functional.gumbel_softmax(flow.tensor([0.0, 99.0]), hard=True).tolist()
    [0.0, 1.0]
    """
    x = tensor_argument("gumbel_softmax", logits, "logits")
    noise = -x.new_empty(x.shape, dtype=dtypes.widened(x.dtype)).exponential_().log()
    soft = ((x + noise.to(x.dtype)) / tau).softmax(dim)
    if not hard:
        return soft
    one_hot = soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1)
    return one_hot + (soft - soft.detach())


class SamplingMethods:
    bernoulli = bernoulli
    bernoulli_ = bernoulli_
    multinomial = multinomial
