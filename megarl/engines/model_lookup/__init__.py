"""An external model package for SGLang, which saves it from importing all of its 250 models.

SGLang looks for a model in such a package first, and imports its own only if the model is not there.
"""

MODEL_VARIABLE = "MEGARL_ENGINE_MODEL"  # the model's folder
