"""Our operators and models beside PyTorch's on CUDA, or on the CPU where there is no CUDA."""
