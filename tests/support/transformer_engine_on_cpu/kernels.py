"""The compiled kernels that an update without FP8 calls, in torch, with the extensions' own arguments."""

import itertools
from collections import Counter

import torch

CALLS = Counter()  # so that a test can tell that a path was taken
TRANSFORMER_ENGINE = {
    "get_cublasLt_version": lambda: 130101,
    "get_num_cublas_streams": lambda: 1,
}
_DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def _kernel(function):
    def run(*args, **kwargs):
        CALLS[function.__name__] += 1
        with torch.no_grad():
            return function(*args, **kwargs)

    TRANSFORMER_ENGINE[function.__name__] = run
    return run


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS is column-major, so in torch's terms this is b times a."""
    assert a.dtype == b.dtype
    a = a.flatten(0, -2).float()
    a = a.T if transpose_a else a
    return b.flatten(0, -2).float().T @ a if transpose_b else b.float() @ a


def _store(out, result, accumulate):
    result = result.view_as(out)
    out.data.copy_(out.data + result if accumulate else result)


@_kernel
def generic_gemm(a, transpose_a, b, transpose_b, out, _quantizer, out_dtype, bias, *rest, **_):
    _bias_dtype, _gelu, _gelu_input, is_gradient, _workspace, _size, accumulate, _split = rest
    result, bias_gradient = _product(a, transpose_a, b, transpose_b), None
    if bias is not None and is_gradient:
        bias_gradient = b.flatten(0, -2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        result = result + bias
    if out is None:
        out = torch.empty(result.shape, dtype=a.dtype if out_dtype is None else _DTYPES[out_dtype.name])
        accumulate = False
    _store(out, result, accumulate)
    return out, bias_gradient, None, None


@_kernel
def te_general_grouped_gemm(a_list, transpose_a, b_list, transpose_b, outs, _dtype, rows, biases, *rest):
    _bias_dtype, single_output, _gelu_input, is_gradient, _workspaces, _size, accumulate, *_ = rest
    outs = outs[0].split([int(count) for count in rows]) if single_output else outs
    for a, b, out, bias in zip(a_list, b_list, outs, biases, strict=True):
        result = _product(a, transpose_a, b, transpose_b)
        if bias.numel() and is_gradient:
            bias.copy_(b.flatten(0, -2).float().sum(0))
        elif bias.numel():
            result = result + bias
        _store(out, result, accumulate)
    return biases


def _rms_norm(x, weight, inverse_rms):
    return x * inverse_rms.view(*x.shape[:-1], 1) * weight


@_kernel
def rmsnorm_fwd(x, weight, eps, _out, _quantizer, out_dtype, _sm_margin, zero_centred):
    inverse_rms = (x.float().square().mean(-1) + eps).rsqrt().flatten()
    normed = _rms_norm(x.float(), weight.float() + zero_centred, inverse_rms)
    return normed.to(_DTYPES[out_dtype.name]), None, inverse_rms


@_kernel
def rmsnorm_bwd(gradient, x, inverse_rms, weight, _sm_margin, zero_centred):
    normed = _rms_norm(x.float(), 1, inverse_rms)
    gradient = gradient.float().reshape(x.shape)
    to_normed = gradient * (weight.float() + zero_centred)
    across = to_normed - normed * (to_normed * normed).mean(-1, keepdim=True)
    to_weight = (gradient * normed).flatten(0, -2).sum(0)
    return _rms_norm(across, 1, inverse_rms).to(x.dtype), to_weight.to(weight.dtype)


@_kernel
def multi_tensor_l2norm(_chunk, _flag, lists, _per_tensor):
    return torch.nn.utils.get_total_norm([tensor.float() for tensor in lists[0]])[None], None


@_kernel
def multi_tensor_adam(_chunk, _flag, lists, lr, beta1, beta2, eps, step, decoupled, corrected, decay):
    """Lists of gradients, weights and both moments; and of master weights, if those are not the weights."""
    assert decoupled and corrected
    for gradient, weight, mean, square, *masters in zip(*lists, strict=True):
        master = masters[0] if masters else weight
        mean.copy_(beta1 * mean.float() + (1 - beta1) * gradient)
        square.copy_(beta2 * square.float() + (1 - beta2) * gradient**2)
        direction = mean.float() / (1 - beta1**step) / ((square.float() / (1 - beta2**step)).sqrt() + eps)
        master -= lr * (direction + decay * master)
        weight.copy_(master)


def _attend(query, key, value, query_bounds, key_bounds, scale, window):
    """Plain softmax attention a run, whose last query is its last key. A window counts earlier keys."""
    copies = query.shape[1] // key.shape[1]
    key, value = (heads.float().repeat_interleave(copies, dim=1) for heads in (key, value))
    outputs = []
    runs = (itertools.starmap(slice, itertools.pairwise(b.tolist())) for b in (query_bounds, key_bounds))
    for queries, keys in zip(*runs, strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[queries].float(), key[keys]) * scale
        positions = torch.arange(scores.shape[2])
        ages = positions[-scores.shape[1] :, None] - positions
        hidden = (ages < 0) | (ages > window) if window >= 0 else ages < 0
        scores = scores.masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[keys]))
    return torch.cat(outputs).to(query.dtype)


@_kernel
def fused_attn_fwd(_max_queries, _max_keys, _training, scale, dropout, _zero_fill, layout, *rest):
    *_, mask, softmax, window, bottom_right, query_bounds, key_bounds, query, key, value = rest[:12]
    assert (layout.name, mask.name) == ("NVTE_THD_THD_THD", "NVTE_PADDING_CAUSAL_BOTTOM_RIGHT_MASK")
    assert softmax.name == "NVTE_VANILLA_SOFTMAX" and bottom_right and not dropout and window[1] == 0
    output = _attend(query, key, value, query_bounds, key_bounds, scale, window[0])
    statistics, random_state = torch.zeros(1), torch.zeros(2)
    return [output, statistics, random_state]


@_kernel
def fused_attn_bwd(_max_queries, _max_keys, scale, *rest):
    window, _, _, query_bounds, key_bounds, query, key, value, _output, gradient = rest[11:21]
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    with torch.enable_grad():
        output = _attend(*inputs, query_bounds, key_bounds, scale, window[0])
    of_bias, of_sinks = None, None
    return [*torch.autograd.grad(output, inputs, gradient.reshape(output.shape)), of_bias, of_sinks]


def wgrad_gemm_accum_fp32(inputs, gradient, main_grad):
    """Apex's."""
    CALLS["wgrad_gemm_accum_fp32"] += 1
    main_grad += gradient.flatten(0, -2).float().T @ inputs.flatten(0, -2).float()
