"""Tensor, pipeline, data and expert parallelism: one graph in, one graph per rank out."""
