"""Translates a loop nest into LLVM vector instructions.

No optimiser runs afterwards, so the operations and their order are exactly those written here.
"""

# llvmlite does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from distrt._backends.cpu.generated import functions
from distrt._backends.cpu.tuned import simd
from distrt._backends.cpu.tuned.intrinsics import masked_load, masked_store, reduce_lanes
from distrt._backends.cpu.tuned.simd import FLOAT, INT16, INT32, INT64, LANES, Vector, vector_of
from distrt._backends.fusion.formulas import COMPARISONS
from distrt._backends.fusion.loops import Loop, Nest, Step
from distrt._backends.fusion.primitives import LONGEST_ROW
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

NAME = "kernel"
_DOUBLES, _BYTE = vector_of(ir.DoubleType()), ir.IntType(8)
_ELEMENTS = {4: FLOAT, 2: INT16, 1: _BYTE}
#: A NumPy array's first field is the address of its data.
_DATA_FIELD = object.__basicsize__

_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negative": "fneg",
    "logical_and": "and_",
    "logical_or": "or_",
    "logical_xor": "xor",
    "logical_not": "not_",
    "where": "select",
}
_INTRINSICS = {name: name for name in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")}
_INTRINSICS["abs"] = "fabs"


def _maximum(a: Vector, b: Vector) -> Vector:
    return simd.where((a > b) | a.isnan(), a, b)


def _minimum(a: Vector, b: Vector) -> Vector:
    return simd.where((a < b) | a.isnan(), a, b)


#: For each reduction: how it combines values, and its identity element.
_REDUCTIONS: dict[str, tuple[Callable[[Vector, Vector], Vector], float]] = {
    "row_sum": (lambda a, b: a.new(a.builder.fadd(a.value, b.value)), 0.0),
    "row_max": (_maximum, -math.inf),
    "row_min": (_minimum, math.inf),
}


def _decoded(stored: Vector, dtype: DType) -> Vector:
    if dtype.itemsize == 1:
        return stored.new(stored.builder.uitofp(stored.value, vector_of(FLOAT)))
    if dtype._is_half:
        return (simd.from_bfloat16 if dtype is dtypes.bfloat16 else simd.from_float16)(stored)
    return stored


def _encoded(x: Vector, dtype: DType) -> Vector:
    if dtype is dtypes.bool_:
        return (x > 0.0).resized(_BYTE)
    if dtype._is_half:
        return (simd.to_bfloat16 if dtype is dtypes.bfloat16 else simd.to_float16)(x)
    return x


def module_for(nest: Nest) -> ir.Module:
    """A module with the function `kernel(start, stop, table, *inputs, *outputs)`.

    It does the tiles from `start` to `stop`, which are numbered part by part. The table is that of
    a `Launch`, and it and the other arrays are NumPy's own objects.
    """
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [INT64] * (3 + len(nest.dtypes)))
    function = ir.Function(module, signature, NAME)
    _Emitter(nest, ir.IRBuilder(function.append_basic_block())).kernel(*function.args)
    return module


class _Emitter:
    def __init__(self, nest: Nest, builder: ir.IRBuilder) -> None:
        self._nest, self._builder = nest, builder
        self._dtypes = [nest.dtypes[pointer.array] for pointer in nest.pointers]
        self._summed = {pointer for loop in nest.loops for pointer, _ in loop.sums}
        self._values: dict[int, Vector] = {}
        #: For each pointer, in bytes: its address in this row's column 0, and its step per column.
        self._addresses: list[ir.Value] = []
        self._column_steps: list[ir.Value] = []
        #: Whether this is the first row of its part.
        self._is_first_row: ir.Value = None

    def kernel(self, start: ir.Value, stop: ir.Value, table: ir.Value, *arrays: ir.Value) -> None:
        nest, builder = self._nest, self._builder
        table, *data = (self._word(each, _DATA_FIELD) for each in (table, *arrays))
        words = (self._word(table, 8 * n) for n in range(1 << 30))
        rows, rows_per_part, tiles = next(words), next(words), next(words)
        sizes = [next(words) for _ in range(nest.ndim)]
        bounds = [(next(words), next(words)) for _ in nest.loops]
        steps = [
            [builder.mul(next(words), INT64(dtype.itemsize)) for _ in range(2 + nest.ndim)]
            for dtype in self._dtypes
        ]
        origins = [
            builder.add(data[pointer.array], each[0])
            for pointer, each in zip(nest.pointers, steps, strict=True)
        ]
        self._column_steps = [each[1] for each in steps]

        with self._range(start, stop) as (unit, _):
            part, tile = builder.udiv(unit, tiles), builder.urem(unit, tiles)
            first_row = builder.mul(part, rows_per_part)
            last_row = self._least(builder.add(first_row, rows_per_part), rows)
            with self._range(first_row, last_row) as (row, _):
                self._is_first_row = builder.icmp_signed("==", row, first_row)
                index = self._unravelled(row, sizes)
                self._addresses = []
                for pointer, address in enumerate(origins):
                    places = [part] if pointer in self._summed else index
                    for place, step in zip(places, steps[pointer][2:], strict=False):
                        address = builder.add(address, builder.mul(place, step))
                    self._addresses.append(address)
                for loop, (low, high) in zip(nest.loops, bounds, strict=True):
                    low = builder.add(low, builder.mul(tile, INT64(LONGEST_ROW)))
                    self._loop(loop, low, self._least(builder.add(low, INT64(LONGEST_ROW)), high))
        builder.ret_void()

    # Integers and loops

    def _word(self, address: ir.Value, offset: int) -> ir.Value:
        return self._builder.load(self._pointer(self._builder.add(address, INT64(offset)), INT64))

    def _pointer(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self._builder.inttoptr(address, kind.as_pointer())

    def _least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self._builder.select(self._builder.icmp_signed("<", a, b), a, b)

    def _unravelled(self, row: ir.Value, sizes: Sequence[ir.Value]) -> list[ir.Value]:
        index: list[ir.Value] = []
        for size in reversed(sizes[1:]):
            index.insert(0, self._builder.urem(row, size))
            row = self._builder.udiv(row, size)
        return [row, *index]

    @contextlib.contextmanager
    def _range(
        self, start: ir.Value, stop: ir.Value, step: int = 1, carried: list[Vector] | None = None
    ) -> Iterator[tuple[ir.Value, list[Vector]]]:
        """A loop. Its body replaces the items of `carried`, which then has their final values."""
        builder, carried = self._builder, carried or []
        entry = builder.block
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        initial = [start, *(each.value for each in carried)]
        counter, *others = variables = [builder.phi(value.type) for value in initial]
        builder.cbranch(builder.icmp_signed("<", counter, stop), body, end)
        builder.position_at_end(body)
        carried[:] = [Vector(builder, each) for each in others]
        yield counter, carried
        following = [builder.add(counter, INT64(step)), *(each.value for each in carried)]
        for variable, first, later in zip(variables, initial, following, strict=True):
            variable.add_incoming(first, entry)
            variable.add_incoming(later, builder.block)
        builder.branch(test)
        builder.position_at_end(end)
        carried[:] = [Vector(builder, each) for each in others]

    def _loop(self, loop: Loop, start: ir.Value, stop: ir.Value) -> None:
        builder, nodes = self._builder, self._nest.nodes
        for node in loop.before:
            self._values[node] = self._node(node, start, None)
        # Sums are kept in float64, so that their error does not grow with the row's length.
        totals = [
            Vector(builder, kind([_REDUCTIONS[name][1]] * LANES))
            for name in (nodes[node].name for node in loop.reductions)
            for kind in [_DOUBLES if name == "row_sum" else vector_of(FLOAT)]
        ]
        # The second loop runs once if some columns are left over.
        left = builder.and_(builder.sub(stop, start), INT64(LANES - 1))
        left = builder.select(builder.icmp_signed("<", start, stop), left, INT64(0))
        whole = builder.sub(stop, left)
        for low, high, count in (start, whole, None), (whole, stop, left):
            with self._range(low, high, LANES, totals) as (column, _):
                self._body(loop, column, count, totals)
        for node, total in zip(loop.reductions, totals, strict=True):
            total = reduce_lanes(total, _REDUCTIONS[nodes[node].name][0])
            is_wide = total.value.type == _DOUBLES
            self._values[node] = (
                total.new(builder.fptrunc(total.value, vector_of(FLOAT))) if is_wide else total
            )

    def _body(self, loop: Loop, column: ir.Value, count: ir.Value, totals: list[Vector]) -> None:
        """One vector of columns. Unless `count` is None, only that many of them exist."""
        builder, values = self._builder, self._values
        for node in loop.body:
            values[node] = self._node(node, column, count)
        for number, node in enumerate(loop.reductions):
            name, (operand,), _ = self._nest.nodes[node]
            (combine, neutral), x = _REDUCTIONS[name], values[operand]
            if count is not None:
                counts = Vector.repeating(builder, builder.trunc(count, INT32))
                x = simd.where(counts.positions() < counts, x, neutral)
            if name == "row_sum":
                x = x.new(builder.fpext(x.value, _DOUBLES))
            totals[number] = combine(totals[number], x)
        for pointer, node in loop.stores:
            self._store(pointer, column, count, values[node])
        for pointer, node in loop.sums:
            x = values[node]
            total = builder.fadd(self._load(pointer, column, count).value, x.value)
            total = builder.select(self._is_first_row, x.value, total)
            self._store(pointer, column, count, x.new(total))

    # Values

    def _node(self, node: int, column: ir.Value, count: ir.Value) -> Vector:
        builder, (name, operands, attribute) = self._builder, self._nest.nodes[node]
        if name == "load":
            return self._load(attribute, column, count)
        if name == "constant":
            return Vector(builder, vector_of(INT32)([attribute] * LANES)).from_bits()
        x, *rest = (self._values[each] for each in operands)
        values = [each.value for each in (x, *rest)]
        if name in _INSTRUCTIONS:
            return x.new(getattr(builder, _INSTRUCTIONS[name])(*values))
        if name in _INTRINSICS:
            return x.intrinsic(_INTRINSICS[name], *values)
        if name in COMPARISONS:
            compare = builder.fcmp_unordered if name == "not_equal" else builder.fcmp_ordered
            return x.new(compare(COMPARISONS[name], *values))
        if name == "to_bool":
            return x.new(builder.fcmp_unordered("!=", x.value, x.like(0.0).value))
        if name == "to_float":
            return x.new(builder.uitofp(x.value, vector_of(FLOAT)))
        if name in ("maximum", "minimum"):
            return (_maximum if name == "maximum" else _minimum)(x, *rest)
        # `Vector` merges a sum with a product that it can see, and this operand may be one.
        x = x.bits().from_bits()
        if name == "round":
            return _decoded(_encoded(x, attribute), attribute)
        result: Vector = getattr(functions, name)(x)
        return result

    def _places(self, pointer: int, column: ir.Value, count: ir.Value) -> list[ir.Value]:
        """The address of each lane's element. Lanes beyond `count` repeat the last address."""
        builder, element = self._builder, _ELEMENTS[self._dtypes[pointer].itemsize]
        places = []
        for lane in map(INT64, range(LANES)):
            lane = lane if count is None else self._least(lane, builder.sub(count, INT64(1)))
            offset = builder.mul(builder.add(column, lane), self._column_steps[pointer])
            places.append(self._pointer(builder.add(self._addresses[pointer], offset), element))
        return places

    def _vector(self, pointer: int, column: ir.Value) -> ir.Value:
        itemsize = self._dtypes[pointer].itemsize
        offset = self._builder.mul(column, INT64(itemsize))
        address = self._builder.add(self._addresses[pointer], offset)
        return self._pointer(address, vector_of(_ELEMENTS[itemsize]))

    def _load(self, pointer: int, column: ir.Value, count: ir.Value) -> Vector:
        builder, dtype = self._builder, self._dtypes[pointer]
        step, element = self._nest.pointers[pointer].step, _ELEMENTS[dtype.itemsize]
        if step is Step.REPEATED:
            scalar = builder.load(self._pointer(self._addresses[pointer], element), align=1)
            stored = Vector.repeating(builder, scalar).value
        elif step is Step.STRIDED:
            stored = vector_of(element)(ir.Undefined)
            for lane, place in enumerate(self._places(pointer, column, count)):
                stored = builder.insert_element(stored, builder.load(place, align=1), INT32(lane))
        elif count is None:
            stored = builder.load(self._vector(pointer, column), align=1)
        else:
            stored = masked_load(builder, vector_of(element), self._vector(pointer, column), count)
        return _decoded(Vector(builder, stored), dtype)

    def _store(self, pointer: int, column: ir.Value, count: ir.Value, x: Vector) -> None:
        builder = self._builder
        stored = _encoded(x.bits().from_bits(), self._dtypes[pointer]).value
        if self._nest.pointers[pointer].step is Step.STRIDED:
            # Last lane first, so that a repeated place ends up with its own lane's value.
            for lane, place in reversed(list(enumerate(self._places(pointer, column, count)))):
                builder.store(builder.extract_element(stored, INT32(lane)), place, align=1)
        elif count is None:
            builder.store(stored, self._vector(pointer, column), align=1)
        else:
            masked_store(builder, stored, self._vector(pointer, column), count)
