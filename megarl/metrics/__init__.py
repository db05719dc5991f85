"""A run's metrics: computing them from batches, warning about bad trends, and logging them."""
