"""Ports whose code no replay confirms on the reference: spans, and the other layers' growth."""

import pytest

import opdiff

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from tests.pytorch.models import recorded  # noqa: E402

BATCH = torch.linspace(-9, 9, 24 * 32).view(24, 32).square().sin()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2, 32, 32) / 6, requires_grad=False)

    def forward(self, x):
        return x + (x @ self.weights[0].T).tanh() @ self.weights[1].T


class Unit(nn.Module):
    """The reference shows none of the tensors between its modules."""

    def __init__(self, block):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(32, 32, False), nn.Tanh(), nn.Linear(32, 32, False)
        self.fc1.weight.data, self.fc2.weight.data = block.weights.clone()

    def forward(self, x):
        return x + self.fc2(self.act(self.fc1(x)))


class Odd(nn.Module):
    """No replay knows this code."""

    def __init__(self, error=0.0):
        super().__init__()
        self.error = error

    def forward(self, x):
        return (x.roll(1, 1) + x.sin() / 4) * 0.9 + self.error * x.roll(7, 1)


class PortedOdd(Odd):
    pass


def compared(folder, ours, theirs, dtype=torch.float32):
    actual = recorded(nn.Sequential(*ours).to(dtype), folder / "a", lambda x: x(BATCH.to(dtype)))
    return opdiff.compare(
        actual, recorded(nn.Sequential(*theirs), folder / "g", lambda x: x(BATCH))
    )


@pytest.fixture
def blocks():
    torch.manual_seed(0)
    return [Block() for _ in range(3)]


@pytest.mark.parametrize("name", ["fc1", "act", "fc2"])
def test_a_module_with_no_counterpart_is_replayed_as_in_the_first_layer(tmp_path, blocks, name):
    units = list(map(Unit, blocks))
    getattr(units[1], name).register_forward_hook(lambda _, args, result: result * 1.1)
    (culprit,) = compared(tmp_path, units, blocks).culprits
    assert (culprit.op, culprit.span) == (f"model.1.{name}.forward.0", ())


def test_a_right_replay_clears_a_module_but_not_its_weight(tmp_path, blocks):
    units = list(map(Unit, blocks))
    units[1].fc1.weight.data *= 1.1
    (culprit,) = compared(tmp_path, units, blocks).culprits
    assert (culprit.op, culprit.span) == (
        "model.1.forward.0",
        ("model.1.fc1.weight", "model.1.fc2.weight"),
    )


def test_the_first_layer_is_no_witness_for_itself(tmp_path, blocks):
    units = list(map(Unit, blocks))
    for unit in units:
        unit.act = nn.ReLU()
    assert "model.0.act.forward.0" in compared(tmp_path, units, blocks).culprits[0].span


class Other(PortedOdd):
    pass


def odd_layers(folder, last, noise=0.002):
    """Eight layers gather some error. No layer's growth is too much for code of any kind."""
    ours = [*(PortedOdd(noise) for _ in range(8)), last]
    result = compared(folder, ours, [Odd() for _ in ours], torch.bfloat16)
    return [x.op for x in result.culprits]


@pytest.mark.parametrize(("error", "culprits"), [(0.04, []), (0.1, ["model.8.forward.0"])])
def test_the_other_layers_show_how_far_an_error_may_grow(tmp_path, error, culprits):
    assert odd_layers(tmp_path, PortedOdd(error)) == culprits


def test_layers_of_another_class_are_no_peers(tmp_path):
    assert not odd_layers(tmp_path, Other(0.1))


def test_among_exact_layers_one_may_still_round(tmp_path):
    assert not odd_layers(tmp_path, PortedOdd(0.04), noise=0.0)


def test_a_culprit_has_the_line_of_its_own_code_or_else_of_its_call(tmp_path, blocks):
    result = compared(tmp_path, map(Unit, blocks), blocks)
    lines, start = {x.name: x.source for x in result.ops}, Unit.forward.__code__.co_firstlineno
    assert lines["model.1.forward.0"] == f"{__file__}:{start}"
    assert lines["model.1.fc1.forward.0"] == f"{__file__}:{start + 1}"


def test_a_weight_has_the_role_of_its_counterpart(tmp_path):
    class Dense(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.kernel, self.shift = linear.weight, linear.bias

        def forward(self, x):
            return x @ self.kernel.T + self.shift

    linear = nn.Linear(32, 16)
    bases = {x.name: x.basis for x in compared(tmp_path, [Dense(linear)], [linear]).ops}
    assert bases["model.0.forward.0"] == "operator"


def test_padding_is_left_out_where_a_module_flattens_the_batch(tmp_path):
    class Flattening(nn.Module):
        def __init__(self, fill):
            super().__init__()
            self.fill, self.first, self.act = fill, nn.Tanh(), nn.SiLU()

        def forward(self, x, attention_mask):
            x = self.first(x) + self.fill * (1 - attention_mask[..., None])
            return self.act(x.flatten(0, 1)).view_as(x)

    class Ported(Flattening):
        pass

    def step(model):
        model(BATCH.view(2, 12, 32), attention_mask=torch.ones(2, 12, dtype=torch.long).triu(1))

    sides = (
        recorded(Ported(0.1), tmp_path / "a", step),
        recorded(Flattening(0), tmp_path / "g", step),
    )
    assert opdiff.compare(*sides).verdict == "agree"


def test_a_tensor_is_followed_into_a_dtensor(tmp_path, blocks, monkeypatch):
    from torch import distributed
    from torch.distributed.tensor import parallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh, unit = distributed.init_device_mesh("cpu", (1,)), Unit(blocks[0])
        parallel.parallelize_module(unit, mesh, {"fc2": parallel.RowwiseParallel()})
        run = recorded(unit, tmp_path, lambda model: model(BATCH))
    finally:
        distributed.destroy_process_group()
    producers = {x.name: x.producers for x in opdiff.compare(run, run).ops}
    assert producers["model.fc2.forward.0.input0"] == ("model.act.forward.0",)
