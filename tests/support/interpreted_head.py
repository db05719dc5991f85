"""The head's Triton kernels under Triton's interpreter, against float64. Run by `test_logprobs.py`.

In a process of its own, since Triton decides whether to interpret when it is imported.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch

from megarl.training import logprobs
from megarl.training.kernels import logits_triton
from tests.training.test_logprobs import check_against_float64

logprobs.kernels_for = lambda hidden: logits_triton
check_against_float64(tokens=2, vocab=2 * logits_triton.BLOCK + 5)
logits_triton.BLOCK, logits_triton.SLICE_LOGITS = 32, 1  # several slices of several blocks, the last ragged
for seed, tokens in enumerate((0, 1, 5)):
    check_against_float64(tokens, seed=seed)
check_against_float64(tokens=3, scale=300)
check_against_float64(tokens=3, entropy_too=False)
check_against_float64(tokens=3, dtype=torch.bfloat16)
check_against_float64(tokens=3, softcap=3.0)
check_against_float64(tokens=3, softcap=3.0, scale=300)
