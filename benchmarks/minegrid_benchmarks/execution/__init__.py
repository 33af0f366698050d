"""Building, training and scoring models in worker processes."""
