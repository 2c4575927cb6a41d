"""The stages, each a plain function from tables and options to new tables."""
