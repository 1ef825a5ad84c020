"""The `vkops` command line, with the benchmarks and the conformance checks that it runs."""
