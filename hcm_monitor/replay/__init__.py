"""Past lots run through the nightly code again, to see what it would have caught."""
