"""Modules that a family needs and Megatron lacks. Only a part's `build` imports them."""
