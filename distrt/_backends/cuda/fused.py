"""Generates the CUDA kernel of a fused group, on top of kernels/fused.cuh.

The order of every sum follows from the number of rows and columns alone. It depends neither on the
GPU, nor on addresses, nor on what else is in the group.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from distrt._backends.base import Array
from distrt._backends.cuda import compiler
from distrt._backends.cuda.arrays import C_TYPES, PACK_BYTES, by_value
from distrt._backends.cuda.compiler import boolean, divided_up, power_of_two
from distrt._backends.cuda.expressions import NAMES, definition
from distrt._backends.fusion.formulas import PREDICATES, Node
from distrt._backends.fusion.groups import Group
from distrt._backends.fusion.kernels import GeneratedKernel, Launcher
from distrt._backends.fusion.loops import Launch, Loop, Nest, Pointer, Step
from distrt._layout import dtypes

_WARP, _BLOCK, _MOST_THREADS = 32, 256, 512
#: The columns that a thread takes at a time: 16 bytes of half precision, or twice that of float32.
_PACK = 8
#: The number of parts that fills a large GPU, and the fewest and the most rows in a part.
_PARTS, _FEW_ROWS, _MANY_ROWS = 1024, 4, 64
#: For each reduction: its functor and its identity element.
_REDUCTIONS = {
    "row_sum": ("Sum()", "0.0f"),
    "row_max": ("Max()", "-infinity()"),
    "row_min": ("Min()", "infinity()"),
}

_SOURCE = """\
#include "fused.cuh"

constexpr int N = {pack}, ITEMS = {items};

__global__ void __launch_bounds__({block})
fused(const Geometry<{dims}, {loops}, {pointers}> g, {parameters}) {{
    const i64 unit = row_group();
    const i64 part = {part};
    const i64 first = ({tile} * blockDim.x + threadIdx.x) * N;
    {sums}
    for (int taken = 0; taken < {rows_per_part}; ++taken) {{
        // Spare threads are needed in their warp's shuffles. They repeat the last row.
        const i64 row = part * {rows_per_part} + taken;
        const bool exists = row < g.rows;
        const RowIndex<{index}, {dims}> index(exists ? row : g.rows - 1, g.sizes);
        {row}
    }}
    {finish}
}}
"""
_LOOP = """\
#pragma unroll
for (int item = 0; item < ITEMS; ++item) {{
    const i64 column = g.columns[{loop}].start + first + item * blockDim.x * N;
    const i64 count = g.columns[{loop}].stop - column;
    {body}
}}"""


class _RowLayout(NamedTuple):
    """How a row is divided among threads."""

    pack: int
    threads: int
    #: The packs that each thread takes.
    items: int
    tiles: int


def _row_layout(launch: Launch) -> _RowLayout:
    pack = _PACK if launch.width >= _PACK else 1
    packs = divided_up(launch.width, pack)
    items = divided_up(packs, _MOST_THREADS) if launch.nest.reduces_rows else 1
    tiles = 1 if launch.nest.reduces_rows else divided_up(packs, _BLOCK)
    threads = divided_up(packs, items * tiles)
    threads = power_of_two(threads) if threads < _WARP else _WARP * divided_up(threads, _WARP)
    return _RowLayout(pack, threads, items, tiles)


class CudaKernel(GeneratedKernel):
    def __init__(self, xp: Any, group: Group) -> None:
        # No result is written over an input, so the compiler may keep a row in registers.
        super().__init__(xp, group, {})

    def key(self, inputs: Sequence[Array]) -> Hashable:
        return tuple([(array.strides, array.data.ptr % PACK_BYTES) for array in inputs])

    def rows_per_part(self, rows: int) -> int:
        return min(max(rows // _PARTS, _FEW_ROWS), _MANY_ROWS)

    def launcher(self, launch: Launch, rows_per_part: int, inputs: Sequence[Array]) -> Launcher:
        layout = _row_layout(launch)
        kernel = _kernel(launch, layout, [array.data.ptr for array in inputs])
        block = _block(launch.nest, layout)
        grid = divided_up(divided_up(launch.rows, rows_per_part) * layout.tiles, block[1])
        geometry = by_value(launch.table(rows_per_part, layout.tiles))
        return lambda arrays: kernel(grid, block, geometry, *arrays)

    def add_parts(self, partial_sums: Array, divisor: int) -> Array:
        # That module is otherwise loaded only if its switch is on.
        from distrt._backends.cuda.tuned.reductions import sum_of_rows

        return sum_of_rows(self.xp, partial_sums, divisor)


def _block(nest: Nest, layout: _RowLayout) -> tuple[int, int]:
    """The threads of a row, and the rows of a block. A block can reduce only one long row."""
    is_alone = nest.reduces_rows and layout.threads > _WARP
    return layout.threads, 1 if is_alone else max(_BLOCK // layout.threads, 1)


def _kernel(launch: Launch, layout: _RowLayout, addresses: Sequence[int]) -> compiler.Launcher:
    """`addresses` are those of the inputs. The outputs are new, and so aligned."""
    nest, writer = launch.nest, _Writer(launch, layout.pack, addresses)
    parameters = [
        f"{'const ' * (n < len(addresses))}{C_TYPES[dtype._numpy]}* __restrict__ a{n}"
        for n, dtype in enumerate(nest.dtypes)
    ]
    sums = [f"sums{n}_{pointer}" for n, loop in enumerate(nest.loops) for pointer, _ in loop.sums]
    threads, rows = _block(nest, layout)
    index = "u32" if launch.rows * layout.tiles < 2**31 else "u64"
    source = _SOURCE.format(
        pack=layout.pack,
        items=layout.items,
        block=max(threads * rows, _BLOCK) if threads <= _BLOCK else _MOST_THREADS,
        dims=nest.ndim,
        loops=len(nest.loops),
        pointers=len(nest.pointers),
        parameters=", ".join(parameters),
        index=index,
        part="unit" if nest.reduces_rows else f"{index}(unit) / {index}(g.tiles)",
        tile="i64(0)" if nest.reduces_rows else "(unit - part * g.tiles)",
        rows_per_part="g.rows_per_part" if sums else 1,
        sums=_lines([f"Pack<float, N> {name}[ITEMS] = {{}};" for name in sums], 1),
        row=_lines(writer.row(), 2),
        finish=_lines(writer.finish(), 1),
    )
    return compiler.generated(source, "fused", "fusion")


def _lines(statements: Iterable[str], depth: int) -> str:
    return "\n".join(statements).replace("\n", "\n" + "    " * depth)


class _Writer:
    """Writes a kernel's statements.

    In them, array k is ak and node k is vk. Pointer k is rk in the current row, and its pack is pk.
    """

    def __init__(self, launch: Launch, pack: int, addresses: Sequence[int]) -> None:
        self._launch, self._nest, self._pack, self._addresses = launch, launch.nest, pack, addresses

    def row(self) -> Iterator[str]:
        nest = self._nest
        summed = {pointer for loop in nest.loops for pointer, _ in loop.sums}
        for n, pointer in enumerate(nest.pointers):
            if n not in summed:
                yield f"const auto r{n} = a{pointer.array} + index.offset(g.steps[{n}]);"
        for number, loop in enumerate(nest.loops):
            yield from (self._definition(node, "*r{}") for node in loop.before)
            reductions = [(node, *_REDUCTIONS[nest.nodes[node].name]) for node in loop.reductions]
            yield from (f"float v{node} = {neutral};" for node, _, neutral in reductions)
            yield _LOOP.format(loop=number, body=_lines(self._body(number, loop), 1))
            yield from (f"v{node} = row_reduce(v{node}, {how});" for node, how, _ in reductions)

    def finish(self) -> Iterator[str]:
        for number, loop in enumerate(self._nest.loops):
            puts = [
                f"put<{self._is_packed(n, number)}>(a{self._nest.pointers[n].array} + part * "
                f"g.steps[{n}].row[0], column, 1, part * g.rows_per_part < g.rows ? count : 0, "
                f"sums{number}_{n}[item]);"
                for n, _ in loop.sums
            ]
            if puts:
                yield _LOOP.format(loop=number, body=_lines(puts, 1))

    def _body(self, number: int, loop: Loop) -> Iterator[str]:
        nodes = self._nest.nodes
        for n in (nodes[node].attribute for node in loop.body if nodes[node].name == "load"):
            arguments = f"r{n}, column, g.steps[{n}].column, count"
            yield f"const auto p{n} = fetch<N, {self._is_packed(n, number)}>({arguments});"
        yield from (f"Pack<{self._type(n)}, N> p{n};" for n, _ in loop.stores)
        each = [self._definition(node, "p{}[i]") for node in loop.body]
        for node in loop.reductions:
            functor, operand = _REDUCTIONS[nodes[node].name][0], nodes[node].operands[0]
            each.append(f"if (i < count) v{node} = {functor}(v{node}, v{operand});")
        each += [f"p{n}[i] = from_float<{self._type(n)}>(v{node});" for n, node in loop.stores]
        each += [f"if (exists) sums{number}_{n}[item][i] += v{node};" for n, node in loop.sums]
        yield f"#pragma unroll\nfor (int i = 0; i < N; ++i) {{\n    {_lines(each, 1)}\n}}"
        for n, _ in loop.stores:
            arguments = f"r{n}, column, g.steps[{n}].column, exists ? count : 0, p{n}"
            yield f"put<{self._is_packed(n, number)}>({arguments});"

    def _definition(self, number: int, element: str) -> str:
        node = self._nest.nodes[number]
        loaded = f"to_float({element.format(node.attribute)})" if node.name == "load" else None
        return definition(number, node, loaded)

    def _type(self, pointer: int) -> str:
        return C_TYPES[self._nest.dtypes[self._nest.pointers[pointer].array]._numpy]

    def _is_packed(self, pointer: int, loop: int) -> str:
        """Whether each of the pointer's packs in a loop is whole, and aligned for one access."""
        array, step = self._nest.pointers[pointer]
        (offset, _, *row_steps), columns = self._launch.steps[pointer], self._launch.columns[loop]
        itemsize = self._nest.dtypes[array].itemsize
        address = self._addresses[array] if array < len(self._addresses) else 0
        places = [address + (offset + columns.start) * itemsize, *(s * itemsize for s in row_steps)]
        is_aligned = not any(each % min(self._pack * itemsize, PACK_BYTES) for each in places)
        return boolean(step is Step.ADJACENT and is_aligned and len(columns) % self._pack == 0)


def sample_launchers() -> Iterable[compiler.Launcher]:
    """A row reduction with a column sum, and every function, on packed and strided operands."""
    nodes = [Node("load", (), 0), Node("load", (), 1), Node("less", (0, 1))]
    nodes += [Node("row_sum", (0,)), Node("where", (2, 1, 3)), Node("round", (4,), dtypes.bfloat16)]
    pointers = [Pointer(n, Step.STRIDED if n == 1 else Step.ADJACENT) for n in range(4)]
    kinds = dtypes.bfloat16, dtypes.float32, dtypes.bfloat16, dtypes.float32
    binary = {"arctan2", "copysign", "fmod", "hypot", "maximum", "minimum", "power", "multiply"}
    binary |= {"add", "subtract", "divide"}
    others = NAMES - PREDICATES - {"input", "constant", "round", "where", "to_float"}
    functions = [
        Node(name, (n, 1)[: 1 + (name in binary)]) for n, name in enumerate(sorted(others), 5)
    ]
    for extra, width in ([], 8192), (functions, 4):
        last = len(nodes) + len(extra) - 1
        body = (0, 1, 2, *range(4, last + 1))
        loops = Loop((), (0,), (3,)), Loop((), body, (), ((2, last),), ((3, 4),))
        nest = Nest((*nodes, *extra), kinds, tuple(pointers), loops, 1)
        steps = [(0, 1, width), (0, 8, 1), (0, 1, width), (0, 1, width)]
        launch = Launch(nest, (8,), [range(width)] * 2, steps)
        yield _kernel(launch, _row_layout(launch), [0, 0])
