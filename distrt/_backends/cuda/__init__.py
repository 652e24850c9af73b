"""The CUDA back end: CuPy arrays and NVIDIA's libraries. CuPy is imported on a GPU's first use."""

from distrt._backends.cuda.backend import CudaBackend
from distrt._backends.cuda.gpus import cuda_backend, gpu_count

__all__ = ["CudaBackend", "cuda_backend", "gpu_count"]
