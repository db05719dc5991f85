"""Describes vision towers. The towers themselves are transformers' modules."""
