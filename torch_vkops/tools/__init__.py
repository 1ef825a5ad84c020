"""The command line: its commands, the benchmarks, and the runner of the conformance cases."""
