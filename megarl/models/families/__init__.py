"""A file a family. `registry.py` names them."""
