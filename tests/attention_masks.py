"""Masks such as real batches have, for the tests of attention on each device."""

import numpy as np


def masks(samples, heads, queries, keys):
    """By name. Each broadcasts to the four sizes, and most hide all keys from some queries."""
    random = np.random.default_rng(0)
    rows, columns = np.arange(queries)[:, None], np.arange(keys)
    lengths = np.linspace(keys // 3, keys, samples).reshape(-1, 1, 1, 1)
    left_padding = columns >= keys - lengths
    scattered = (random.random((heads, queries, keys)) < 0.7) & (rows % 7 > 0)

    def additive(visible, hidden):
        return np.where(visible, 0, hidden).astype(np.float32)

    return {
        "right padding": columns < lengths - keys // 3,
        "left padding": left_padding,
        "window": abs(columns - 2 * rows) < 9,
        "random": scattered,
        "queries only": rows % 3 > 0,
        "bias": additive(scattered, -np.inf) + random.standard_normal(keys, np.float32),
        "infinite padding": additive(left_padding, -np.inf),
        "huge padding": additive(left_padding, np.finfo(np.float32).min / 2),
        "huge rows": additive(left_padding & (columns <= rows), -1e12),
    }
