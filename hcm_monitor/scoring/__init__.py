"""The step from a line's state and new wafers to decisions and the next state. Start at `step.py`."""
