"""Rows that call several functions, or several spellings of one, on the same inputs."""

import operator

from tests.ops.row import Row


def each(name, names, *inputs, **options):
    """A row for the functions `names`, called on the same inputs."""
    names = names.split()

    def function(m, *tensors):
        return [getattr(m, op)(*tensors) for op in names]

    return Row(name, function, *inputs, covers=names, **options)


def each_inplace(name, names, *inputs, **options):
    """A row for the in-place methods `names`, each on a copy of the first input."""
    names = names.split()

    def function(m, target, *others):
        return [getattr(target.clone(), op)(*others) for op in names]

    return Row(name, function, *inputs, covers=names, **options)


def operators(name, names, *inputs, number, **options):
    """A row for binary operators: on two tensors, with `number` on the left, and in place."""
    names = names.split()

    def function(m, a, b):
        results = []
        for op in names:
            plain, inplace = getattr(operator, f"__{op}__"), getattr(operator, f"__i{op}__")
            results += [plain(a, b), plain(number, b), inplace(a.clone(), b)]
        return results

    covers = [f"__{form}{op}__" for op in names for form in ("", "r", "i")]
    return Row(name, function, *inputs, covers=covers, **options)
