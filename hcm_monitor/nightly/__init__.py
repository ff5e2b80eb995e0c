"""The step on files and frames: `score` with its one commit, and `predict`."""
