"""The objects that live in Ray's worker processes, and that the controller calls.

The controller imports them to name their methods, so they import Megatron and SGLang only when they start.
"""
