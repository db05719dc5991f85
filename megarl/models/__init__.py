"""Describes models: their layers, and how Megatron's tensors correspond to Hugging Face's.

A `Family` (in `families/`) reads a model's config.json and returns an `Architecture`, whose layers are made
of `Part`s (in `parts/`). Loading, weight sync, export, LoRA and the memory plan all follow from that
description.

Only `mcore/` imports Megatron. Parts import it inside `build` and `settings`, so that the controller can
describe a model without loading Megatron.
"""
