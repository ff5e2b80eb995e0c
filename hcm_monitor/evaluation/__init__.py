"""Past lots through the step again, and two models compared on them."""
