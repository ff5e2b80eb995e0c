"""The append-only record of past runs: its one reader and writer."""
