"""What flash-attn's Python layer calls in place of its CUDA extension: attention in torch ops.

Like the real one, it leaves rows beyond the last sequence unwritten, and its backward pass does
not repeat bit for bit.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor

import torch

from corechecker.intercept.overrides import bypassed

_noise = itertools.count()


def _attend(q, k, v, slopes, scale, causal, left, right, softcap, keep):
    q, k, v = (x.float().transpose(0, 1).contiguous() for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    scores = (q[:, :, None] * k[:, None]).sum(-1) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    right = 0 if causal else right
    hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1) * keep(scores)
    return (weights[..., None] * v[:, None]).sum(2).transpose(0, 1), scores.logsumexp(-1)


def _dropout(chance, state):
    draw = torch.Generator().manual_seed(int(state[0]))
    return lambda x: (torch.rand(x.shape, generator=draw) >= chance) / (1 - chance)


def _spans(ends):
    return [slice(*pair) for pair in itertools.pairwise(ends.tolist())]


def _forward(q, k, v, parts, sums, slopes, dropout, *options):
    state = torch.randint(2**31, (2,)) if dropout else torch.tensor([next(_noise)] * 2)
    out, keep = torch.full_like(q, next(_noise)), _dropout(dropout, state)
    for part in parts:
        place = (slice(None), part) if isinstance(part, slice) else part
        out[part], sums[place] = _attend(q[part], k[part], v[part], slopes, *options, keep)
    return out, sums, torch.empty(0), state


def _backward(grad, inputs, gradients, parts, state, slopes, dropout, *options):
    keep = _dropout(dropout, state)
    for gradient in gradients:
        gradient.fill_(next(_noise))
    for part in parts:
        # The op runs below autograd, which a thread of its own has again.
        def differentiate(part=part):
            own = [x[part].detach().float().requires_grad_() for x in inputs]
            out = _attend(*own, slopes, *options, keep)[0]
            return torch.autograd.grad(out, own, grad[part].detach().float())

        exact = _on_a_thread(differentiate)
        for gradient, value in zip(gradients, exact, strict=True):
            gradient[part] = value * (1 + next(_noise) % 2 * 2**-23)
    return *gradients, torch.empty(0)


def _on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(bypassed()(function)).result()


def fwd(q, k, v, out, slopes, dropout, scale, causal, left, right, softcap, *rest):
    sums = torch.empty(len(q), q.shape[2], q.shape[1])
    options = scale, causal, left, right, softcap
    return _forward(q, k, v, range(len(q)), sums, slopes, dropout, *options)


def varlen_fwd(q, k, v, out, ends, *rest):
    slopes, _, _, dropout, scale, _, *options = rest[4:14]
    sums = torch.full((q.shape[1], len(q)), float(next(_noise)))
    return _forward(q, k, v, _spans(ends), sums, slopes, dropout, scale, *options)


def bwd(grad, q, k, v, out, sums, dq, dk, dv, *rest):
    return _backward(grad, (q, k, v), (dq, dk, dv), range(len(q)), rest[-1], *rest[:7])


def varlen_bwd(grad, q, k, v, out, sums, dq, dk, dv, ends, _, slopes, *rest):
    dropout, scale, _, *options = rest[2:9]
    parts = _spans(ends)
    return _backward(
        grad, (q, k, v), (dq, dk, dv), parts, rest[-1], slopes, dropout, scale, *options
    )
