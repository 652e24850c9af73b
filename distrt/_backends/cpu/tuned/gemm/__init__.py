"""Float32 matrix multiplication on register tiles, which `matmul` and `convolution` share.

`products` divides a product into cache blocks and among threads, `tiles` has its microkernels,
`pointers` lets those be written as LLVM instructions, and `memory` provides aligned buffers.
"""
