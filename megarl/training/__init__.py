"""Megatron-Core trainers. Only the `mcore` package imports Megatron, and nothing here Ray or SGLang."""
