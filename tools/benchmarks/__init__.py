"""Measures the figures in the docs. Run each as `python -m tools.benchmarks.NAME`."""
