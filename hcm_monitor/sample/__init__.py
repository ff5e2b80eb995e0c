"""A simulated polishing line, and a fab around it, for the demo, the tests and the benchmarks."""
