"""The flow of `npuflow llm`."""
