"""Helpers that any package may use: files, plug-ins, secrets and environment variables."""
