"""`npuflow tune`: the search for the best ATC settings of a model."""
