"""Megatron modules and layer specs that some family needs. Parts import them only inside their methods."""
