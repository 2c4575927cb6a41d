"""`npuflow llm`: continuous batching, simulated on the step times of compiled plans."""
