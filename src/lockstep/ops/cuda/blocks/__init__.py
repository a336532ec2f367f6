"""Kernels for ggml's block types, which read the bytes as they lie in a GGUF file."""
