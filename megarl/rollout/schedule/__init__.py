"""The rollout schedule: the buffer decides which prompts are sampled when, and the dispatcher where.

Start with `buffer.py`, which has a worked example. Nothing here calls Ray, so the tests run on a virtual
clock.
"""
