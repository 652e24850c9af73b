"""The layers' computations, as functions."""

# ruff: noqa: F401, F403

from distrt._ops.activations import *
from distrt._ops.attention import *
from distrt._ops.creation.sampling import gumbel_softmax
from distrt._ops.dropout import *
from distrt._ops.embedding import *
from distrt._ops.embedding_bags import *
from distrt._ops.indexing.gather_scatter import one_hot
from distrt._ops.indexing.patches import fold, pixel_shuffle, pixel_unshuffle, unfold
from distrt._ops.losses import *
from distrt._ops.normalization import layer_norm, log_softmax, rms_norm, softmax
from distrt._ops.products.grouped import grouped_mm
from distrt._ops.products.linear import linear
from distrt._ops.reductions.norms import cosine_similarity, normalize, pairwise_distance
from distrt._ops.shaping.padding import pad
from distrt._ops.spatial import *
