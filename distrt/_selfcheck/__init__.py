"""Comparing each tuned CUDA path with its plain formula, for `distrt doctor`.

A path is one of the names in DISTRT_CUDA_OFF. `comparisons.py` says what to compute for each, and
`harness.py` computes it on the GPU and on the CPU. `distrt doctor` runs this package as a program,
in one process per path.
"""
