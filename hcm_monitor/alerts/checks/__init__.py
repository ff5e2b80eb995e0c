"""The checks that run once the wafers are scored. Every module here is found and run.

A module has `KINDS`, the kinds of alert that it raises, and `check`, which yields them from `Observations`.
An alert that `check` no longer yields ends, unless the module has an `is_over` that says otherwise.
"""
