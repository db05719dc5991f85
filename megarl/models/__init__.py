"""Model families: their layers, and how Megatron's tensors are stored by Hugging Face.

Only `mcore` imports Megatron, and only a part's `build` imports that.
"""
