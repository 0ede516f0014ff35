"""A small transformer with a router, and a device whose kernels can be made to err."""

from opdiff.tools.record import record
from tests.support import extra

torch = extra("torch")
nn, aten = torch.nn, torch.ops.aten
checkpoint = extra("torch.utils.checkpoint").checkpoint


class Experts(nn.Module):
    """Like Mixtral's. Equal keys may be sorted in any order, and `is_reversed` takes another."""

    def __init__(self):
        super().__init__()
        self.gains, self.act, self.is_reversed = nn.Parameter(torch.randn(4, 16)), nn.SiLU(), False

    def forward(self, x, chosen):
        keys = chosen * len(x) + torch.arange(len(x)) * (-1 if self.is_reversed else 1)
        order = keys.argsort()
        return self.act(x[order] * self.gains[chosen[order]])[order.argsort()]


class Router(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(-1).max(-1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(16, 1e-6), nn.Linear(16, 48), nn.Linear(16, 16)
        self.router, self.experts, self.scale = Router(16, 4), Experts(), 1.0

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        rows = (x + self.out(attended[:, 0])).flatten(0, 1)
        score, chosen = self.router(rows)
        return (rows + self.experts(rows, chosen) * score[:, None]).view_as(x)


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.a, self.b = nn.Embedding(20, 16), Block(), Block()
        self.head, self.reentrant = nn.Linear(16, 20), reentrant

    def forward(self, tokens):
        x = self.a(self.embed(tokens))
        if self.reentrant is None:
            return self.head(self.b(x))
        return self.head(checkpoint(self.b, x, use_reentrant=self.reentrant))


def step(model, seed=1):
    tokens = torch.randint(20, (2, 12), generator=torch.Generator().manual_seed(seed))
    nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten()).backward()


def recorded(model, folder, step=step):
    with record(model, folder):
        step(model)
    return folder


def after(module, change):
    sound = module.forward
    module.forward = lambda *args: change(sound(*args))


class Device(extra("torch.utils._python_dispatch").TorchDispatchMode):
    """`change(result)` is applied to one operator, from its call number `start` on."""

    def __init__(self, operator, change, start=0):
        super().__init__()
        self.operator, self.change, self.waiting = operator, change, start

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket is not self.operator:
            return result
        self.waiting -= 1
        return self.change(result) if self.waiting < 0 else result
