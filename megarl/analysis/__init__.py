"""Tools for experiments: `megarl replay`, `megarl sweep` and `megarl report`.

An *arm* of an experiment is one choice of settings, and has one run for each seed. A sweep stores its runs
in the folders `SWEEP/ARM/seed-N`.
"""
