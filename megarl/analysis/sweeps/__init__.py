"""Trains a recipe several times: with different settings, and with several seeds for each.

An *arm* is one choice of settings. A sweep has an arm for each entry of `sweep.arms` at each point of
`sweep.grid`, and trains it once for each of `sweep.seeds`, in the folder `RUN_DIR/ARM/seed-N`.
"""
