"""A simulated polishing line, for the demo, the tests and the benchmarks."""
