"""The compiled SPIR-V, and what can be read from it."""
