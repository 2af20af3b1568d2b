"""Small random programs, and all that a user could observe of one."""

import itertools
import random
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nonlin

WIDTH, REGISTERS = 8, 3
SCRIPT = torch.jit.CompilationUnit("def halve(x):\n    return x.mul_(0.5)\n")


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clamp(-0.5, 0.5))
    backward = staticmethod(lambda ctx, grad: grad)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 9

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] ** 2 / 3


class HalveInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    backward = staticmethod(lambda ctx, grad: grad / 2)


class Square(torch.autograd.Function):
    forward = staticmethod(lambda x, scale=0.25: scale * x * x)
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(inputs[0] * 0.5))
    backward = staticmethod(lambda ctx, grad: (grad * ctx.saved_tensors[0], None))


# As many libraries do, long before any model is accelerated.
cube, halve_in_place, square = Cube.apply, HalveInPlace.apply, Square.apply


def rms_norm(m, a, b):
    wide = a.float()
    return m.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1)).to(a.dtype)


def layer_norm(m, a, b):
    variance, mean = torch.var_mean(a, -1, unbiased=False, keepdim=True)
    return (a - mean) / (variance + 0.1).sqrt() * m.weight + m.bias


def packed_gate(m, a, b):
    gate, up = m.wide(a).chunk(2, -1)
    return up * F.silu(gate)


def conv1d(m, a):
    return torch.addmm(m.bias, a.flatten(0, 1), m.first.weight).view(a.shape)


def untracked(m, a, b):
    with torch.no_grad():
        fixed = torch.tanh(a * 2)
    return fixed * b


def edited_under_no_grad(m, a, b):
    with torch.no_grad():
        return a.mul_(0.75)


def edited_by_data(m, a, b):
    if m.is_strict:
        return edited_under_no_grad(m, a, b)
    a.data.mul_(0.75)
    return a


def data_replaced(m, a, b):
    if m.is_strict:
        return edited_under_no_grad(m, a, b)
    a.data = a.data * 0.75
    return a


def written_out(a, b):
    with torch.no_grad():
        return torch.sin(b.detach().clone().to(a.dtype), out=a)


def row_zeroed(m, a, b):
    a[0, 1] = 0
    return a


def kept(m, a, b):
    m.log.append(a)
    return a


def hooked(m, a, b):
    if type(a) is torch.Tensor:
        _ = a.grad_fn  # Without this, eager crashes on a view that has just been written to.
    if a.requires_grad:
        a.register_hook(lambda grad: None if grad is None else grad * 1.5)
    return a


def vmapped(m, a, b):
    return a if m.checkpoints else torch.vmap(torch.sin)(F.gelu(a.clone()) * 2)


STEPS = {
    "linear": lambda m, a, b: m.first(a),
    "second linear": lambda m, a, b: m.second(a),
    "linear by hand": lambda m, a, b: a @ m.first.weight,
    "block": lambda m, a, b: m.block(a),
    "gelu": lambda m, a, b: F.gelu(a),
    "gelu by hand": lambda m, a, b: 0.5 * a * (1 + torch.tanh(0.8 * (a + 0.04 * a**3))),
    "swish": lambda m, a, b: a * torch.sigmoid(m.weight * a),
    "relu": lambda m, a, b: a.relu(),
    "relu squared": lambda m, a, b: F.relu(a).square() / a.shape[-1],
    "tanh": lambda m, a, b: torch.tanh(a / 3) * 3,
    "choice": lambda m, a, b: torch.where(a > 0, a, torch.expm1(a.clamp(max=0))),
    "scale": lambda m, a, b: 1 - a * 0.7,
    "bias": lambda m, a, b: a + m.bias,
    "own": lambda m, a, b: nonlin.mish(a),
    "own gate": lambda m, a, b: nonlin.silu.gated(a, b),
    "own norm": lambda m, a, b: nonlin.rms_norm(a, WIDTH, eps=0.1),
    "sum": lambda m, a, b: a + b,
    "product": lambda m, a, b: a * b,
    "gate": lambda m, a, b: F.silu(m.first(a)) * m.second(a),
    "gated block": lambda m, a, b: b + m.first(F.gelu(m.second(a)) * m.first(b)),
    "transposed weight": lambda m, a, b: conv1d(m, a),
    "transposed block": lambda m, a, b: b + conv1d(m, F.gelu(conv1d(m, a))),
    "matrix of tokens": lambda m, a, b: a.reshape(-1, WIDTH).view(a.shape),
    "own linear": lambda m, a, b: nonlin.linear(a, m.first.weight, m.bias, "silu"),
    "packed gate": packed_gate,
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "torch's rms_norm": lambda m, a, b: F.rms_norm(a, (WIDTH,), None, 0.1),
    "torch's layer_norm": lambda m, a, b: F.layer_norm(a, (WIDTH,), m.weight, m.bias, 0.1),
    "normalize": lambda m, a, b: F.normalize(a, dim=-1, eps=0.3) * 2,
    "softmax": lambda m, a, b: a.softmax(-1),
    "float": lambda m, a, b: a.float(),
    "like": lambda m, a, b: a.type_as(b),
    "transpose": lambda m, a, b: a.mT,
    "view": lambda m, a, b: a[:],
    "expand": lambda m, a, b: a[:1].expand_as(a),
    "slice": lambda m, a, b: m.wide(a)[..., :WIDTH],
    "every other": lambda m, a, b: torch.cat([a, b], 1)[:, ::2],
    "time first": lambda m, a, b: a.transpose(0, 1).contiguous().transpose(0, 1),
    "script": lambda m, a, b: SCRIPT.halve(a),
    "out": lambda m, a, b: written_out(a, b),
    "contiguous": lambda m, a, b: a.contiguous(),
    "detach": lambda m, a, b: a.detach(),
    "identity": lambda m, a, b: F.dropout(a, training=False),
    "in place": lambda m, a, b: F.silu(a, inplace=True),
    "relu in place": lambda m, a, b: a.relu_(),
    "residual in place": lambda m, a, b: a.add_(b),
    "gate in place": lambda m, a, b: a.mul_(a.sigmoid()),
    "straight through": lambda m, a, b: Straight.apply(a),
    "function that saves": lambda m, a, b: Cube.apply(a),
    "function in place": lambda m, a, b: HalveInPlace.apply(a),
    "function with setup_context": lambda m, a, b: Square.apply(a),
    "bound function": lambda m, a, b: cube(a),
    "bound function in place": lambda m, a, b: halve_in_place(a),
    "bound function with setup_context": lambda m, a, b: square(a),
    **{f.__name__: f for f in (untracked, edited_under_no_grad, edited_by_data, data_replaced)},
    **{f.__name__: f for f in (row_zeroed, kept, hooked, vmapped)},
}
REGIONS = ["module", "autocast", "no_grad", "offload", "checkpoint", "reentrant", "function"]


def draw(rng, length, depth=0):
    """A list of (step or region, target, first source, second source, the region's program)."""
    program, latest = [], 0
    for _ in range(length):
        first = latest if rng.random() < 0.7 else rng.randrange(REGISTERS)
        latest = first if rng.random() < 0.7 else rng.randrange(REGISTERS)
        is_region = depth < 2 and rng.random() < 0.12
        name = rng.choice(REGIONS if is_region else list(STEPS))
        inner = draw(rng, rng.randint(1, 5), depth + 1) if is_region else None
        program.append((name, latest, first, rng.randrange(REGISTERS), inner))
    return program


class Program(nn.Module):
    """`is_strict` makes autograd refuse a program whose eager gradients would be corrupt."""

    def __init__(self, program, is_strict=False, log=None, checkpoints=False):
        super().__init__()
        self.program, self.is_strict, self.checkpoints = program, is_strict, checkpoints
        self.log = [] if log is None else log
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.wide = nn.Linear(WIDTH, 2 * WIDTH)
        self.block = nn.Sequential(nn.Linear(WIDTH, 12), nn.SiLU(True), nn.Linear(12, WIDTH))
        self.weight, self.bias = (nn.Parameter(torch.randn(WIDTH) / 4 + mean) for mean in (1, 0))
        self.parts = nn.ModuleDict()
        for index, (name, *_, inner) in enumerate(program):
            if inner:
                runs_twice = name in ("checkpoint", "reentrant", "function")
                hooks = checkpoints or runs_twice or name == "offload"
                self.parts[str(index)] = Program(
                    inner, is_strict, None if runs_twice else self.log, hooks
                )

    def forward(self, x):
        values = [x * 1, x.flip(1), x.sin()]
        for index, (name, target, a, b, inner) in enumerate(self.program):
            if inner:
                values[target] = self.region(name, self.parts[str(index)], values[a])
            else:
                values[target] = STEPS[name](self, values[a], values[b])
        return values[target]

    def region(self, name, part, x):
        if name in ("checkpoint", "reentrant", "function"):
            if self.is_strict:
                x.requires_grad and self.log.append(Cube.apply(x))  # A checkpoint saves its input.
                return part(x)
            run = part.forward if name == "function" else part
            return checkpoint(run, x, use_reentrant=name == "reentrant" and x.requires_grad)
        contexts = {
            "autocast": lambda: torch.autocast(x.device.type, torch.float16),
            "no_grad": torch.no_grad,
            "offload": nullcontext if self.is_strict else torch.autograd.graph.save_on_cpu,
        }
        with contexts.get(name, nullcontext)():
            return part(x)


def observe(program, prepare=lambda model: None, is_strict=False):
    """The values, gradients and layouts of all that the program gives or keeps."""
    torch.manual_seed(0)
    model, x = Program(program, is_strict), torch.randn(2, WIDTH, WIDTH, requires_grad=True)
    prepare(model)
    tensors = [model(x), *model.log]
    tracked = [each for each in tensors if each.requires_grad]
    for each in tracked:
        each.retain_grad()
    weights = torch.randn(len(tracked), *x.shape)
    if tracked:
        sum((each * weight).sum() for each, weight in zip(tracked, weights, strict=True)).backward()
    pairs = itertools.combinations(tensors, 2)
    return {
        "values": [each.detach() for each in tensors],
        "gradients": [each.grad for each in (x, *tracked, *model.parameters())],
        "kinds": [(type(t), t.dtype, t.stride(), t.requires_grad) for t in tensors],
        "aliases": [(a is b, a.untyped_storage() is b.untyped_storage()) for a, b in pairs],
    }


def check(seed):
    """Whether eager could run the program with this seed. If so, both must agree."""
    rng = random.Random(seed)
    program = draw(rng, rng.randint(2, 12))
    try:
        observe(program, is_strict=True)
        expected = observe(program)
    except RuntimeError:
        return False
    found = observe(program, nonlin.accelerate)
    assert (found["kinds"], found["aliases"]) == (expected["kinds"], expected["aliases"]), program
    tolerance = 3e-2 if "autocast" in str(program) else 2e-4
    for name in ("values", "gradients"):
        for ours, theirs in zip(found[name], expected[name], strict=True):
            assert (ours is None) == (theirs is None), program
            if theirs is not None and theirs.isfinite().all():
                error = (ours.double() - theirs.double()).norm()
                assert error <= tolerance * (theirs.double().norm() + 0.1), (name, program)
    return True
