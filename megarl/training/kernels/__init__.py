"""Element-wise work on logits, once in torch for CPUs and once in Triton for GPUs, behind the same names."""
