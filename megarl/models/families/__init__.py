"""The built-in model families, one in each file. `registry.py` maps `model_type` to them."""
