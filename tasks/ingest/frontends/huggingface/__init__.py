"""Reads a Hugging Face directory, and builds the graph of one step of its model on one device."""
