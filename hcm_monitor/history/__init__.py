"""The append-only record of past nights: its one reader and writer."""
