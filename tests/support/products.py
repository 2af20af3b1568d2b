"""Sending products of any size to one engine, on any processor, and counting them."""

from contextlib import contextmanager
from unittest import mock

from nonlin.kernels.matmul import engines
from nonlin.nn import feed_forward
from nonlin.ops.linear import slabs
from nonlin.ops.loss import chunks


@contextmanager
def generated_products(engine="generated"):
    """Slabs have 192 tokens and units. Gives a list that gets the shape of each product."""
    shapes, addmm = [], slabs.addmm

    def counted(out, *others):
        shapes.append(tuple(out.shape))
        addmm(out, *others)

    def engine_for(*sizes):
        return engine if min(sizes) > 0 else None

    with (
        mock.patch.multiple(engines, engine_for=engine_for, SHORTEST_SIDE=1),
        mock.patch.multiple(slabs, _TOKENS=192, _ELEMENTS=1, _ELEMENTS_PER_THREAD=0, addmm=counted),
        mock.patch.object(feed_forward, "_FEW_INPUTS", 0),
        mock.patch.object(chunks, "addmm", counted),
    ):
        yield shapes
