"""Orders of summation in plain PyTorch, and operands that tell them apart."""

import torch

from hf_sparse.kernels.on_cpu.orders import Call, exact_product
from tests.support.tensors import normal


def order_for(op, x_shape, rows, has_bias=False):
    """The order of ours that the check finds `op` to have, if any."""
    strides = torch.empty(x_shape).stride()
    product = exact_product(Call(op, torch.bfloat16, x_shape, strides, rows, has_bias))
    return product and product.order


def cancelling(batch, rows, cols, dtype=torch.bfloat16, prune=lambda weight: weight):
    """An input and a weight, in whose rows an eighth of the nonzeros are huge and sum to zero."""
    weight = prune(normal((rows, cols), dtype))
    for row in weight:
        places = row.nonzero()[:, 0]
        places = places[torch.randperm(len(places))][: len(places) // 16 * 2]
        huge = (torch.rand(len(places) // 2) + 1).mul(2**14).to(dtype)
        row[places] = torch.cat([huge, -huge])
    return (torch.rand(*batch, 1) + 1).to(dtype).expand(*batch, cols).contiguous(), weight


def _terms(x, weight, flushes):
    """[..., rows, cols], each of which is exact."""
    if flushes:
        x, weight = (own * (own.abs() >= torch.finfo(own.dtype).tiny) for own in (x, weight))
    return x.float()[..., None, :] * weight.float()


def _in_turn(terms):
    total = terms.new_zeros(terms.shape[:-1])
    for term in terms.unbind(-1):
        total = total + term
    return total


def _in_lanes(terms, lanes, folds):
    sums = _in_turn(terms.unflatten(-1, (terms.shape[-1] // lanes, lanes)).mT)
    while folds and sums.shape[-1] > 1:
        sums = sum(sums.chunk(2, -1))
    return _in_turn(sums)


def sum_in_lanes(x, weight, bias, lanes=64, folds=True, flushes=False, rounds_before_bias=False):
    """By default, torch's order with AVX2."""
    terms, cols = _terms(x, weight, flushes), x.shape[-1]
    whole, runs = cols // lanes * lanes, cols // 16 * 16
    total = _in_lanes(terms[..., :whole], lanes, folds) + _in_lanes(terms[..., whole:runs], 8, True)
    total = _in_turn(torch.cat([total[..., None], terms[..., runs:]], -1))
    total = total.to(x.dtype).float() if rounds_before_bias else total
    return (total if bias is None else total + bias).to(x.dtype)


def sum_in_pairs(x, weight, bias, block):
    """oneDNN's order with AVX-512 BF16."""
    odd_first = _terms(x, weight, True).unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    total = _in_turn(torch.stack([_in_turn(own) for own in odd_first.split(block, -1)], -1))
    return (total if bias is None else total + bias).to(x.dtype)


def sum_in_float64(x, weight, bias):
    return (x.double() @ weight.double().T + (0 if bias is None else bias.double())).to(x.dtype)
