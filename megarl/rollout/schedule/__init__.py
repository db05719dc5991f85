"""Decides which prompts are sampled when, and on which engine."""
