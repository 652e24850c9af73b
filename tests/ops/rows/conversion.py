from tests.ops.row import Row, floats, ints, positive

CASTS = ["bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double"]


def copies(m, x, y):
    there_and_back = x.cpu().to(x.device)
    return m.clone(x), m.detach(x) * x, x.clone().detach_(), there_and_back, x.clone().copy_(y)


def metadata(m, x):
    y = x.transpose(0, 1)[1:]
    facts = [y.dim(), y.ndimension(), m.numel(y), y.nelement(), y.size(-1), *y.size(), *y.stride()]
    facts += [y.element_size(), y.is_contiguous(), m.is_floating_point(y), m.is_tensor(y), len(y)]
    return [x.new_full((), int(fact), dtype=m.int64) for fact in facts]


def promotions(m, x):
    kinds = [m.bool, m.uint8, m.int8, m.int64, m.float16, m.bfloat16, m.float64]
    return [x.to(m.promote_types(a, b)) for i, a in enumerate(kinds) for b in kinds[i + 1 : i + 3]]


ROWS = [
    Row(
        "to:casts",
        lambda m, x: [getattr(x, cast)() for cast in CASTS],
        positive(5, 3),
        twice=False,
        tolerance=1e-2,
        covers=CASTS,
    ),
    Row(
        "to",
        lambda m, x, i: (x.to(m.float64), x.to("cpu", m.int32), i.type_as(x), x.type(m.int8)),
        floats(5, 3),
        ints(2),
        covers=["type", "type_as"],
    ),
    Row("clone", copies, floats(5, 3), ints(3), covers=["detach", "detach_", "cpu", "copy_"]),
    Row(
        "size",
        metadata,
        floats(5, 3),
        constant=True,
        covers=[
            *["dim", "ndimension", "numel", "nelement", "stride", "element_size"],
            *["is_contiguous", "is_floating_point", "is_tensor"],
        ],
    ),
    Row("promote_types", promotions, ints(2, low=0)),
]
