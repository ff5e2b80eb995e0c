"""A simulated fab of saw, lap, polish and gauge, for the tests and benchmarks/nights.py."""
