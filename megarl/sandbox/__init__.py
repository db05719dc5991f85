"""A pool of processes for code that may block, spin or crash, such as a user's reward function.

`pool` is the caller's side. `fork_server` and `cleanup` run on the other side, and `wire` carries the
messages between the two. The pool knows nothing about the programs that it runs. It contains failures,
but it is no security boundary: the processes have the caller's files, network and environment variables.
Code that a model wrote runs through `untrusted`, which is one.
"""
