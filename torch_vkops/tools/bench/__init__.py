"""The benchmarks behind `vkops bench`, which time our operators and models against their peers.

A *peer* is a baseline: PyTorch on CUDA (or on the CPU if there is no CUDA), Inductor, ncnn or llama.cpp. A *side* is
one implementation in a comparison, ours or a peer's. A *suite* is a named list of cases, each of which is a `BenchCase`
for a single operator or a `Trial` for a whole network.
"""
