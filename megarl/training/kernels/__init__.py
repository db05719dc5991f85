"""Kernels in plain torch for CPUs, and their counterparts for GPUs."""
