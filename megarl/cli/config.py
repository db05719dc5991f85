"""`megarl config`."""

from json import dumps

from megarl.cli.common import AsJson, Overrides, Recipe


def config(recipe: Recipe, overrides: Overrides = None, json: AsJson = False) -> None:
    """Print a recipe with every setting resolved, and the file or override that set each."""
    from megarl.config.origins import resolve_recipe

    resolved = resolve_recipe(recipe, overrides or [])
    if json:
        origins = {".".join(path): origin for path, origin in resolved.origins.items()}
        print(dumps({"config": resolved.settings, "origins": origins}))
    else:
        print("\n".join(resolved.yaml_lines()))
