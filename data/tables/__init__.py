"""Every table that a stage writes, as a typed row."""
