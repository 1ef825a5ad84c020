"""Registers kernels with PyTorch's dispatcher: for our own operators, for ATen's, and the CPU fallback."""
