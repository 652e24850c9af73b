import numpy as np

import distrt as flow


def graph_of(build, *modules, optimizer=None, schedule=None):
    """A graph whose `build` is the given function. It counts the times that `build` has run."""

    class Wrapped(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.modules, self.builds = list(modules), 0
            if optimizer is not None:
                self.add_optimizer(optimizer, lr_sch=schedule)

        def build(self, *args, **kwargs):
            self.builds += 1
            return build(*args, **kwargs)

    return Wrapped()


def instructions(graph):
    """The names of the tasks in the graph's latest recording."""
    calls = [line.split(" = ")[-1].strip() for line in repr(graph).splitlines()[1:]]
    return [call.rpartition("(")[0] for call in calls if call != "input"]


def fused(graph):
    """For each fused task, the names of its ops."""
    return [name[6:-1] for name in instructions(graph) if name.startswith("fused[")]


def assert_same(found, expected):
    """The tensors have the same dtypes, shapes and values."""
    for index, pair in enumerate(zip(found, expected, strict=True)):
        assert (pair[0].dtype, pair[0].shape) == (pair[1].dtype, pair[1].shape)
        values = (each.detach().double().numpy() for each in pair)
        np.testing.assert_array_equal(*values, err_msg=f"result {index}")
