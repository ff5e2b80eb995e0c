"""The simulated polishing line that `demo` runs on."""
