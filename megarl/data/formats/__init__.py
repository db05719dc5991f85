"""Readers for each format of prompt file. `opening.py` chooses among them."""
