"""`megarl preflight` runs the user's recipe on this CPU, with a tiny random model of the same family.

In order: `real_model.py` checks the real model's files, `tiny_model.py` builds the stand-in,
`small_config.py` scales the recipe down, `trial_run.py` trains, and `run_checks.py` checks the results.
"""
