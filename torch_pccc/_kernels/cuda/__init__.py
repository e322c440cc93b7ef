"""Kernels for NVIDIA GPUs, in Triton and as CUDA graphs."""
