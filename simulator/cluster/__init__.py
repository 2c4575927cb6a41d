"""Several devices in step: their collectives, communication buffers and links."""
