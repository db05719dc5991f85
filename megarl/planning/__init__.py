"""The memory plan: works out from a model's dimensions whether a recipe fits its cluster, before it runs.

`megarl plan` prints it, and a run checks it as it starts. A *layout* is a role's parallelism: its tensor,
pipeline, context, expert and data-parallel sizes.
"""
