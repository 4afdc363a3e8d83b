"""Working out which inputs a model takes, and making batches of them."""
