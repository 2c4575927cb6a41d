"""The stage that expands, verifies, simulates and reports the plans of all ranks together."""
