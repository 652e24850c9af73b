"""The layers' computations, as functions."""

# ruff: noqa: F403

from distrt._ops.activations import *
from distrt._ops.attention import *
from distrt._ops.dropout import *
from distrt._ops.embedding import *
from distrt._ops.losses import *
from distrt._ops.spatial import *
