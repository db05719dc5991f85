"""Trains the actor and the critic, and runs frozen models, on Megatron-Core.

Start at `mcore/model_runner.py` for a forward and backward pass, and at `mcore/trainer.py` for an update.
Only `mcore/` imports Megatron, and nothing here imports Ray or SGLang.
"""
