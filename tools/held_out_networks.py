"""A held-out test set: 25 PyTorch networks that fail to learn (SICK), 25 sound ones (HEALTHY).

Written by a language model that had not seen the rules of the tool under test. Each value is a
function that returns (model, batches, loss): four batches (inputs..., targets) of 128 samples,
and loss(output, targets). Seed torch before calling it. Each label was confirmed once by brief
training, the sick networks against mended twins.
"""

import math
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

N = 512
PIXELS, LABELS = (torch.tensor(a) for a in load_digits(return_X_y=True))
IMAGE, ROWS = (1, 8, 8), (8, 8)
CE, MSE = F.cross_entropy, F.mse_loss


def digits(shape=(64,)):
    pick = torch.randperm(len(LABELS))[:N]
    return (PIXELS[pick].float() / 16).view(N, *shape), LABELS[pick]


def table():
    x = torch.randn(N, 8)
    y = x[:, :1] * x[:, 1:2] + torch.sin(2 * x[:, 2:3]) + x[:, 3:4]
    return x, y / y.std()


def picture():
    xy = torch.rand(N, 2) * 2 - 1
    return xy, torch.sin(7 * xy[:, :1]) * torch.cos(5 * xy[:, 1:])


def tokens():
    """Eight tokens out of 20; the target is the one at the place that the first one names."""
    x = torch.randint(1, 20, (N, 8))
    x[:, 0] = torch.randint(1, 4, (N,))
    return x, x.gather(1, x[:, :1]).squeeze(1)


def case(model, data, loss=CE):
    return model, list(zip(*(t.split(128) for t in data), strict=True)), loss


def trained(built, lr=3e-3, steps=60):
    """Adam by hand, since the first use of torch.optim takes seconds to import."""
    model, batches, loss = built
    state = [(p, torch.zeros_like(p), torch.zeros_like(p)) for p in model.parameters()]
    for t in range(1, steps + 1):
        *x, y = batches[t % 4]
        loss(model(*x), y).backward()
        for p, m, v in state:
            m.lerp_(p.grad, 0.1)
            v.lerp_(p.grad.square(), 0.001)
            p.data -= lr * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
        model.zero_grad()
    return built


class Net(nn.Module):
    """A module made of named parts and a function forward(self, *inputs)."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, nn.ModuleList(part) if isinstance(part, list) else part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def mlp(*sizes, act=nn.ReLU, end=()):
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1], *end)


def init(model, fill):
    for m in model.modules():
        if isinstance(m, nn.Linear | nn.Conv2d):
            fill(m.weight)
            nn.init.zeros_(m.bias)
    return model


def cnn(depth=2, act=nn.ReLU, norm=nn.Identity):
    layers = []
    for i in range(depth):
        layers += [nn.Conv2d(12 if i else 1, 12, 3, 1 if i else 2, 1), norm(12), act()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(192, 10))


def recurrent(kind, width=8, **options):
    rnn = kind(width, 48, batch_first=True, **options)
    return Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=nn.Linear(48, 10))


def encoder(depth=2, **options):
    def run(m, x):
        h = m.embed(x) + m.place
        for layer in m.layers:
            h = layer(h)
        return m.head(h[:, 0])

    layer = partial(nn.TransformerEncoderLayer, 24, 2, 48, 0.0, batch_first=True, **options)
    parts = {"embed": nn.Embedding(20, 24), "place": nn.Parameter(torch.randn(8, 24))}
    net = Net(run, **parts, layers=[layer() for _ in range(depth)], head=nn.Linear(24, 20))
    return case(net, tokens())


def attention(mask):
    def run(m, x):
        h = m.embed(x) + m.place
        q, k, v = m.qkv(h).chunk(3, -1)
        scores = (q @ k.mT / math.sqrt(32)).masked_fill(m.mask, -math.inf)
        h = h + scores.softmax(-1) @ v
        return m.head(m.norm(h[:, -1]))

    parts = {"embed": nn.Embedding(20, 32), "place": nn.Parameter(torch.randn(8, 32))}
    net = Net(run, **parts, qkv=nn.Linear(32, 96), norm=nn.LayerNorm(32), head=mlp(32, 64, 20))
    net.register_buffer("mask", mask)
    x, y = tokens()
    return case(net, (x.flip(1), y))


def pooling(dim):
    def run(m, x):
        h = m.embed(x)
        return m.head((F.softmax(m.score(h), dim=dim) * h).sum(1))

    x, y = torch.randn(N, 24, 4), torch.randint(24, (N,))
    x[..., 0] = F.one_hot(y, 24) * 3
    net = Net(run, embed=nn.Linear(4, 16), score=nn.Linear(16, 1), head=mlp(16, 32, 3))
    return case(net, (x, x[torch.arange(N), y, 1:]), MSE)


def experts(k=2, renormalise=False):
    def run(m, x):
        logits = m.router(x)
        top, which = (logits if renormalise else logits.softmax(-1)).topk(k)
        gates = torch.zeros_like(logits).scatter(1, which, top.softmax(-1) if renormalise else top)
        return sum(gates[:, i, None] * expert(x) for i, expert in enumerate(m.experts))

    x = torch.randn(N, 8)
    y = torch.einsum("ni,nio->no", x, torch.randn(4, 8, 4)[x[:, :4].argmax(1)]) / 3
    net = Net(run, router=nn.Linear(8, 4), experts=[nn.Linear(8, 4) for _ in range(4)])
    return case(net, (x, y), MSE)


def quantiser(through):
    def run(m, x):
        z = torch.tanh(m.encode(x - 0.3)) * 2
        return m.decode(z + (z.round() - z).detach() if through else z.round())

    x, _ = digits()
    return case(Net(run, encode=mlp(64, 64, 12), decode=mlp(12, 64, 64)), (x, x), MSE)


def vae(scale=1.0):
    def run(m, x):
        mean, logvar = m.encode(x).chunk(2, -1)
        return m.decode(mean + torch.randn_like(mean) * (logvar / 2).exp()), mean, logvar

    def loss(output, x):
        logits, mean, logvar = output
        kl = (mean**2 + logvar.exp() - logvar - 1).mean() / 2
        return F.binary_cross_entropy_with_logits(logits, x) + 0.01 * kl

    x, _ = digits()
    encode = init(mlp(64, 64, 16), nn.init.kaiming_normal_)
    return case(Net(run, encode=encode, decode=mlp(8, 64, 64)), (x * scale, x), loss)


def siren(careful):
    def run(m, h):
        for layer in m.layers:
            h = torch.sin(30 * layer(h))
        return m.out(h)

    layers = [nn.Linear(a, b) for a, b in pairwise([2] + [32] * 9)]
    for i, layer in enumerate(layers if careful else []):
        bound = math.sqrt(6 / 32) / 30 if i else 1 / 2
        nn.init.uniform_(layer.weight, -bound, bound)
    return case(Net(run, layers=layers, out=nn.Linear(32, 1)), picture(), MSE)


def fourier():
    def run(m, xy):
        angles = xy @ m.waves
        return m.body(torch.cat([angles.sin(), angles.cos()], -1))

    net = Net(run, body=mlp(64, 64, 64, 1))
    net.register_buffer("waves", torch.randn(2, 32) * 6)
    return case(net, picture(), MSE)


def from_scratch(std):
    def run(m, h):
        for w in m.weights[:-1]:
            h = 1 / (1 + torch.exp(-h @ w))
        return h @ m.weights[-1]

    weights = nn.ParameterList(std * torch.randn(a, b) for a, b in pairwise([64, 128, 128, 10]))
    x, y = digits()
    return case(Net(run, weights=weights), (x * 16, y))


def elman(recurrence):
    def run(m, x):
        h = x.new_zeros(len(x), 48)
        for step in x.unbind(1):
            h = (m.read(step) + h @ m.recur).relu()
        return m.head(h)

    net = Net(run, read=nn.Linear(4, 48), recur=nn.Parameter(recurrence), head=nn.Linear(48, 10))
    return case(net, digits((16, 4)))


def remember(detach):
    def run(m, x):
        h = x.new_zeros(len(x), 32)
        for step in m.read(x).unbind(1):
            h = m.cell(step, h.detach() if detach else h)
        return m.head(h)

    x, y = digits()
    steps = torch.cat([x[:, None], torch.zeros(N, 5, 64)], 1)
    net = Net(run, read=nn.Linear(64, 32), cell=nn.GRUCell(32, 32), head=nn.Linear(32, 10))
    return case(net, (steps, y))


def barometer(mean=101_325, spread=900):
    x, y = digits(ROWS)
    return case(recurrent(nn.LSTM), (mean + spread * x, y))


def residual(zero_last):
    def run(m, x):
        h = m.stem(x)
        for block in m.blocks:
            h = h + block(h)
        return m.head(h)

    blocks = [init(mlp(32, 32, 32), nn.init.kaiming_normal_) for _ in range(24)]
    for block in blocks if zero_last else []:
        nn.init.zeros_(block[-1].weight)
    return case(Net(run, stem=nn.Linear(64, 32), blocks=blocks, head=nn.Linear(32, 10)), digits())


def gaussian(positive):
    def loss(output, y):
        mean, variance = output[:, :1], positive(output[:, 1:])
        return (variance.log() + (y - mean) ** 2 / variance).mean() / 2

    return case(mlp(8, 64, 64, 2, act=nn.SiLU), table(), loss)


def contrastive(eps):
    def loss(z, y):
        distance = ((z[:, None] - z).square().sum(-1) + eps).sqrt()
        return torch.where(y[:, None] == y, 9 * distance**2, F.relu(1 - distance) ** 2).mean()

    return case(mlp(64, 64, 8, act=nn.ELU), digits(), loss)


def density(bias):
    def run(m, xy):
        return 1 - torch.exp(-F.relu(m.sigma(m.trunk(xy))))

    net = Net(run, trunk=mlp(2, 64, 64, 64, end=[nn.ReLU()]), sigma=nn.Linear(64, 1))
    nn.init.constant_(net.sigma.bias, bias)
    xy, _ = picture()
    return case(net, (xy, (xy.norm(dim=1, keepdim=True) < 0.6).float()), MSE)


def rings(keep):
    def run(m, h):
        for layer in m.layers:
            h = layer(h)
            active = F.leaky_relu(h)
            h = active if keep else h
        return m.head(h).squeeze(1)

    x = torch.randn(N, 2)
    net = Net(run, layers=[nn.Linear(2, 32), nn.Linear(32, 32)], head=nn.Linear(32, 1))
    return case(net, (x, (x.norm(dim=1) > 1.18).float()), F.binary_cross_entropy_with_logits)


def autoencoder(end, centre=False):
    x, _ = digits()
    x = (x - x.mean(0)) / (x.std(0) + 0.1) if centre else x
    return case(mlp(64, 96, 24, 96, 64, act=nn.GELU, end=[end]), (x, x), MSE)


def sparse_coder():
    def run(m, x):
        top, which = (h := F.relu(m.encode(x - 0.3))).topk(8)
        return m.decode(torch.zeros_like(h).scatter(1, which, top))

    x, _ = digits()
    return case(Net(run, encode=nn.Linear(64, 128), decode=nn.Linear(128, 64)), (x, x), MSE)


def adapter():
    def run(m, x):
        return m.base[1:](m.base[0](x) + m.up(m.down(x)))

    x, y = digits()
    base = trained(case(mlp(64, 64, 10), (x, y)))[0].requires_grad_(False)
    net = Net(run, base=base, down=nn.Linear(64, 8), up=init(nn.Linear(8, 64), nn.init.zeros_))
    return case(net, (x.flip(1), y))


def swiglu():
    def run(m, x, group):
        h = m.stem(x) + m.group(group)
        gate, value = m.up(m.norm(h)).chunk(2, -1)
        return m.head(h + m.down(gate * torch.sigmoid(gate) * value))

    (x, y), group = table(), torch.randint(5, (N,))
    parts = {"stem": nn.Linear(8, 32), "group": nn.Embedding(5, 32), "norm": nn.RMSNorm(32)}
    net = Net(run, **parts, up=nn.Linear(32, 128), down=nn.Linear(64, 32), head=nn.Linear(32, 1))
    return case(net, (x, group, y + group[:, None] / 2), F.smooth_l1_loss)


def counts():
    x, y = table()
    rate = partial(F.poisson_nll_loss, log_input=False, full=True)
    return case(mlp(8, 64, 1, end=[nn.Softplus()]), (x, torch.poisson(4 * F.softplus(y))), rate)


def own_scaler():
    x, y = table()
    x = x * torch.logspace(-1, 4, 8) + torch.logspace(0, 5, 8)
    return case(nn.Sequential(nn.BatchNorm1d(8), *mlp(8, 64, 64, 1, act=nn.Tanh)), (x, y), MSE)


def tagger(end):
    x, y = digits(IMAGE)
    tags = F.one_hot(y, 10).float()
    return case(cnn().append(end), (x, tags), nn.BCEWithLogitsLoss())


def log_loss(p, y):
    return -p.gather(1, y[:, None]).clamp_min(1e-9).log().mean()


def dropped(p):
    return case(mlp(64, 96, 96, 10, act=lambda: nn.Sequential(nn.ReLU(), nn.Dropout(p))), digits())


FUTURE = torch.ones(8, 8, dtype=torch.bool)

SICK = {
    "raw logits given to NLL loss": lambda: case(cnn(), digits(IMAGE), F.nll_loss),
    "ReLU output, signed targets": lambda: case(mlp(8, 64, 1, end=[nn.ReLU()]), table(), MSE),
    "sigmoid decoder, standardised images": lambda: autoencoder(nn.Sigmoid(), centre=True),
    "twelve sigmoid layers": lambda: case(mlp(64, *[32] * 12, 10, act=nn.Sigmoid), digits()),
    "hand-written sigmoids, randn weights, raw pixels": lambda: from_scratch(1.0),
    "CNN after a huge learning rate": lambda: trained(case(cnn(3), digits(IMAGE)), 0.5, 30),
    "LSTM fed pressures in pascals": barometer,
    "hand-written ReLU RNN with randn recurrence": lambda: elman(torch.randn(48, 48)),
    "attention pooling over an axis of size one": lambda: pooling(-1),
    "rounded code without straight-through": lambda: quantiser(False),
    "SIREN with default initialisation": lambda: siren(False),
    "all weights zero": lambda: case(init(mlp(64, 64, 64, 10), nn.init.zeros_), digits()),
    "variance predicted without a constraint": lambda: gaussian(lambda v: v),
    "top-1 router renormalised after the choice": lambda: experts(1, renormalise=True),
    "new deep CNN left in eval mode": lambda: case(
        cnn(22, norm=nn.BatchNorm2d).eval(), digits(IMAGE)
    ),
    "LayerNorm on one output": lambda: case(mlp(8, 64, 1, end=[nn.LayerNorm(1)]), table(), MSE),
    "activation computed but not kept": lambda: rings(False),
    "post-norm transformer after a high learning rate": lambda: trained(encoder(), 0.3, 25),
    "causal mask that hides the diagonal": lambda: attention(mask=FUTURE.triu()),
    "square root of zero distances": lambda: contrastive(0.0),
    "density field that starts below its ReLU": lambda: density(-0.5),
    "sigmoid before BCE with logits": lambda: tagger(nn.Sigmoid()),
    "deep residual net, He weights and no norm": lambda: residual(False),
    "VAE fed pixels up to 255": lambda: vae(255),
    "GRU state detached at every step": lambda: remember(True),
}

HEALTHY = {
    "trained batch-norm CNN": lambda: trained(case(cnn(norm=nn.BatchNorm2d), digits(IMAGE))),
    "very confident trained MLP": lambda: trained(case(mlp(64, 96, 96, 10), digits()), 0.02, 200),
    "trained LSTM": lambda: trained(case(recurrent(nn.LSTM), digits(ROWS)), 0.02),
    "new two-layer GRU": lambda: case(recurrent(nn.GRU, num_layers=2), digits(ROWS)),
    "ReLU RNN with identity recurrence": lambda: elman(torch.eye(48)),
    "new pre-norm transformer": lambda: encoder(norm_first=True, activation="gelu"),
    "trained causal attention": lambda: trained(attention(mask=FUTURE.triu(1)), 0.01),
    "trained, sharp attention pooling": lambda: trained(pooling(1), 0.02),
    "trained top-2 mixture of experts": lambda: trained(experts(), 0.01, 150),
    "rounded code with straight-through": lambda: quantiser(True),
    "trained VAE": lambda: trained(vae()),
    "SIREN initialised as in its paper": lambda: siren(True),
    "Fourier-feature field": fourier,
    "residual branches that start at zero": lambda: residual(True),
    "mean and softplus variance": lambda: gaussian(lambda v: F.softplus(v) + 1e-3),
    "trained sigmoid decoder, many black pixels": lambda: trained(autoencoder(nn.Sigmoid())),
    "top-k sparse autoencoder": sparse_coder,
    "low-rank adapter on a frozen base": adapter,
    "inline SwiGLU with two inputs": swiglu,
    "softplus rate for counts": counts,
    "raw features behind an input batch norm": own_scaler,
    "softmax output, hand-written log loss": lambda: case(
        mlp(64, 64, 10, act=nn.Sigmoid, end=[nn.Softmax(-1)]), digits(), log_loss
    ),
    "log-softmax given to cross-entropy": lambda: case(
        cnn(act=nn.Hardswish).append(nn.LogSoftmax(1)), digits(IMAGE)
    ),
    "half of the units dropped out": lambda: dropped(0.5),
    "deep orthogonal tanh net": lambda: case(
        init(mlp(64, *[48] * 20, 10, act=nn.Tanh), nn.init.orthogonal_), digits()
    ),
}
