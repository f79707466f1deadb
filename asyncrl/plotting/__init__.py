"""`asyncrl plot`: learning curves, with bands over seeds."""
