"""Layers and losses."""

# ruff: noqa: F401, F403

from distrt.nn import attention, functional, graph, init, parallel, parameter, utils
from distrt.nn._activations import *
from distrt.nn._basic import *
from distrt.nn._containers import *
from distrt.nn._losses import *
from distrt.nn._module import *
from distrt.nn._norms import *
from distrt.nn._parameter import *
from distrt.nn._recurrent import *
from distrt.nn._spatial import *
from distrt.nn._stateless import *
from distrt.nn._transformer import *
from distrt.nn.graph import Graph
