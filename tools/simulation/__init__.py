"""Simulates rollouts on a virtual clock: the real buffer and dispatcher, in front of modelled engines.

`engine.py` models SGLang's scheduler, and `speed.py` the time that its steps take.
"""
