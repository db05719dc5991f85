"""`megarl doctor` checks a cluster's nodes, and each part of megarl that only a GPU runs.

`cluster_checks.py` checks every node. `gpu_checks.py` lists the checks of this host's GPUs, which
`isolation.py` runs in a process each. They use whichever device the host has, so most also run on a CPU.
"""
