"""Names with control characters reach neither a terminal nor XML as they are."""

from xml.etree import ElementTree

import pytest

import distrt as flow
from tests.graph.graphs import graph_of
from tests.layouts import WORLD, S, everywhere

NAME, ESCAPED = "é\x1b[2J\0\n\x9b\ufffe", r"é\x1b[2J\x00\n\x9b\ufffe"


def model():
    return flow.nn.Sequential({NAME: flow.nn.Linear(4, 4), "plain": flow.nn.Linear(4, 4)})


def assert_escaped(text):
    assert ESCAPED in text and text.replace("\n", "").isprintable()


def test_show_and_repr():
    picture = flow.debug.show(model(), draw=False)
    assert_escaped(str(picture))
    assert len({len(line) for line in str(picture).splitlines() if "│" in line}) == 1
    assert_escaped("".join(ElementTree.fromstring(picture._repr_svg_()).itertext()))
    assert_escaped(repr(model()))


def test_print_of_a_graph():
    net = model()
    graph = graph_of(net, net)
    graph.__class__ = type(NAME.replace("\0", ""), (type(graph),), {})
    graph(flow.ones(4))
    assert r"\x1b[2J\n" in str(graph) and str(graph).replace("\n", "").isprintable()


@pytest.mark.mpi(min_size=2)
def test_the_report_of_a_trace():
    net = flow.distribute(model(), everywhere(), S(0))
    with flow.debug.trace() as trace:
        net(flow.ones(64 * WORLD, 4, placement=everywhere(), sbp=S(0))).sum().backward()
    assert_escaped(trace.report())
