"""Where the loop's batches come from."""
