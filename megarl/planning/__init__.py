"""Whether a recipe fits its cluster, worked out before it runs."""
