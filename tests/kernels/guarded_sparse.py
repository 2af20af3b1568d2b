"""A script: run the sparse kernels with each of their tensors against an unreadable page."""

import itertools

import torch
from guarded import fenced

from nonlin.kernels import sparse
from nonlin.kernels.cpu import calling
from nonlin.kernels.sparse import pattern, products

MEMORIES = [fenced() for _ in range(6)]
at_end, count = False, 0


def fenced_call(kernel, tasks, *arguments, **variant):
    global count
    count += 1
    memories, moved = iter(MEMORIES), []
    for each in arguments:
        if isinstance(each, torch.Tensor):
            elements = next(memories).view(each.dtype)
            part = elements[-each.numel() :] if at_end else elements[: each.numel()]
            each = part.view(each.shape).copy_(each)
        moved.append(each)
    calling.call(kernel, tasks, *moved, **variant)
    for each, copy in zip(arguments, moved, strict=True):
        if isinstance(each, torch.Tensor):
            each.copy_(copy)


pattern.call = products.call = fenced_call
shapes = itertools.product((1, 13), (1, 7, 64, 65, 520), (1, 9, 64, 75))
for (tokens, units, features), at_end in itertools.product(shapes, (False, True)):  # noqa: B007
    matrix, rows = torch.ones(tokens, units), torch.ones(tokens, features)
    assert sparse.sampled_density(matrix, -1.0, 0.0) == 1
    found, values = sparse.find(matrix, -1.0, 0.0, 1.0)
    # A hook on saved tensors could hand back anything.
    spoilt = found._replace(starts=found.starts * 999, positions=7 - found.positions * 999)
    for weight in (torch.ones(units, features), torch.ones(features, units).T):
        for each in (spoilt, found):
            by_token = sparse.per_token(each, values, weight)
            by_entry = sparse.at_entries(each, rows, weight)[: found.entries]
            by_unit = sparse.per_unit(each, values, rows, not weight.is_contiguous())
        assert by_token.eq(units).all() and by_entry.eq(features).all() and by_unit.eq(tokens).all()
print(count, "calls stayed in bounds")
