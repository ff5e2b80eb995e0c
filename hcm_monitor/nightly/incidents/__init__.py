"""One cause, named once: finding incidents, following them, and what they mean for wafers."""
