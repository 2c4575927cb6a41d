"""What the collectives share: their attributes, their algorithms and their cost."""
