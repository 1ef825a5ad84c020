"""Connects operators to PyTorch's dispatcher: ours, kernels for ATen's, and the CPU fallback."""
