"""What a history knows of some lots, for people who look them up."""
