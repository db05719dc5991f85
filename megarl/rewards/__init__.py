"""Reward functions: how they are called, and the built-in ones."""
