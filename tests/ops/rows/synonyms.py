from tests.ops.row import Row, floats
from tests.ops.spellings import each_inplace


def in_place_functions(m, x):
    return m.clamp_(x.clone(), max=1), m.tanh_(x.clone()), m.zero_(x.detach().clone())


def other_keywords(m, x):
    return (
        x.unsqueeze(axis=0).squeeze(axis=0),
        m.cat(x.unbind(axis=1), axis=0),
        *x.tensor_split(sections=2, axis=1),
        *m.vsplit(x, indices=[1]),
        x.type(m.DoubleTensor).to(x.device),
    )


def memory_formats(m, x):
    ordered = {"memory_format": m.contiguous_format}
    # `view` refuses what is not contiguous.
    return (
        x.T.clone(**ordered).view(-1),
        x.T.contiguous(**ordered).view(-1),
        x.T.to(m.float64, **ordered).view(-1),
        m.ones_like(x.T, **ordered).view(-1),
        m.ones_like(x.T, memory_format=m.preserve_format).T.view(-1),
        x.new_full((), x.nbytes + x.itemsize + x.is_complex() + x.is_sparse),
    )


ROWS = [
    each_inplace(
        "absolute_",
        "absolute_ arccos_ arcsin_ arcsinh_ arctan_ arctanh_ fix_ sgn_",
        floats(3, low=-0.9, high=0.9),
        constant=True,
    ),
    each_inplace("arccosh_", "arccosh_", floats(3, low=1.1), constant=True),
    each_inplace(
        "greater_",
        "greater_ greater_equal_ less_ less_equal_ not_equal_ arctan2_",
        floats(5),
        floats(5),
        constant=True,
    ),
    Row(
        "swapaxes_",
        lambda m, x: (x.clone().swapaxes_(0, 1), x.clone().swapdims_(-1, 0)),
        floats(5, 3),
        covers=["swapdims_"],
    ),
    Row("clamp_:function", in_place_functions, floats(5)),
    Row("tensor_split:keywords", other_keywords, floats(5, 3)),
    Row("clone:memory_format", memory_formats, floats(5, 3), covers=["is_complex"]),
]
