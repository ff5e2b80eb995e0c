"""Share a benchmark's trials among the cores. Never for a timing."""

from itertools import product

from joblib import Parallel, delayed


def every_trial(trial, *choices):
    """Call `trial` on each combination of the choices, and list the results in that order."""
    return Parallel(n_jobs=-1)(delayed(trial)(*arguments) for arguments in product(*choices))
