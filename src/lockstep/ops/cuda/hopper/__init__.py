"""Kernels in CUDA C++ for bfloat16 models on Hopper, where Triton's fall short."""
