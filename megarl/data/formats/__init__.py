"""Reads the rows of each file format."""
