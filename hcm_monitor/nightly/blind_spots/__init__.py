"""What tonight did not see: anything given but not used, expected but absent, or present but implausible."""
