"""Runs a user's environment in a process of its own."""
