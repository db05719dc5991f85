"""Runs a recipe several times, over a grid of settings and seeds."""
