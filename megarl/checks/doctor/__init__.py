"""`megarl doctor`: checks of a cluster's nodes, and of each piece that only a GPU runs.

Start at `checks.py`. The checks use the device that the host has, so a CPU runs the same lines.
"""
