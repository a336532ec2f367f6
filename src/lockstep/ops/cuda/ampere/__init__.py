"""Products in CUDA C++ for every NVIDIA card from compute capability 8.0 on: `mma.sync`, `cp.async`, and 99 KB."""
