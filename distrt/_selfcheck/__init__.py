"""Comparing each tuned CUDA path with its plain formula, for `distrt doctor`.

`comparisons.py` says what to compute, and `comparing.py` computes it on the GPU and on the CPU.
`distrt_launch._gpu_paths` runs this package as a program, once for each path.
"""
