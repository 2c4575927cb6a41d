"""The Prefect flow of `npuflow tune`."""
