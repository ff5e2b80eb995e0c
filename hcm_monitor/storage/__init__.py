"""How things reach the disk and come back: versioned JSON, tables, and folders that appear in one step."""
