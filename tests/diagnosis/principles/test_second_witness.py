"""A marginal accusation needs a cause that explains it, or harm to the results."""

import copy
import json
import runpy
import shutil

import pytest

import opdiff
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, half, normal
from tests.support import DATA, SHARED, extra, needs_shared

X, W = normal(64, 96), normal(96, 48, seed=1, scale=0.1)
NOISE = normal(64, 48, seed=2)


def excused(result):
    return [(each.op, each.cause) for each in result.excused]


def product(folder, change):
    net = Builder()
    device = NpyDevice(folder, net, [net.add("MatMul", "op", "x", W)], X)
    return device.save("op", half(change(X @ W))[0])


def test_a_little_noise_is_unusual_and_no_culprit(tmp_path):
    result = product(tmp_path, lambda y: y + 0.002 * NOISE).compare()
    assert (result.verdict, excused(result)) == ("agree", [("op", "unusual")])


def test_much_noise_needs_no_witness(tmp_path):
    assert blamed(product(tmp_path, lambda y: y + 0.006 * NOISE).compare()) == [("op", "unknown")]


def test_an_operator_that_only_moves_values_needs_no_witness(tmp_path):
    noisy = half(X.T + normal(96, 64, seed=3) / 700)[0]
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    result = run.add(
        "op", "TransposeD", ["x"], (noisy, X.T.copy()), attrs={"perm": [1, 0]}
    ).compare()
    assert blamed(result) == [("op", "unknown")]
    assert 1 < result.ops[-1].excess < 2.4


def test_a_cause_is_a_witness(tmp_path):
    result = product(tmp_path, lambda y: 1.0008 * y).compare()
    assert blamed(result) == [("op", "scale")]
    assert next(x.excess for x in result.ops if x.name == "op") < 2


def test_harm_to_the_results_is_a_witness(tmp_path):
    result = product(tmp_path, lambda y: y + 0.002 * NOISE).compare(tolerance=0.001)
    assert blamed(result) == [("op", "unknown")]


def test_another_operators_harm_is_no_witness(tmp_path):
    noisy = half(abs(X) + normal(64, 96, seed=3) / 700)[0]
    run = HandMade(tmp_path).add("x", "Data", [], half(X)).add("op", "Abs", ["x"], (noisy, abs(X)))
    result = run.add("bad", "Neg", ["op"], (-2 * noisy, -abs(X))).compare()
    assert (blamed(result), excused(result)) == ([("bad", "scale")], [("op", "unusual")])


@pytest.mark.parametrize(("size", "verdict"), [(6e-5, "agree"), (6e-3, "diverge")])
def test_check_asks_for_a_witness_too(size, verdict):
    from tests.pytorch.models import Device, aten, torch

    x, noise = torch.from_numpy(X), torch.from_numpy(normal(64, 96, seed=4))
    with Device(aten.abs, lambda y: y + size * noise), opdiff.check() as run:
        x.abs()
    assert run.result.verdict == verdict
    assert [x.cause for x in run.result.excused] == ["unusual"] * (verdict == "agree")


@needs_shared
@pytest.mark.parametrize("run", ["train-fp16", "train-bf16", "train-bf16-gradient"])
def test_the_gradients_of_a_real_lstm_kernel_are_not_blamed(tmp_path, run):
    extra("transformers")
    zoo = runpy.run_path(str(SHARED / "tools" / "zoo.py"))
    shutil.unpack_archive(DATA / "accelerator" / "lstm.tar.xz", tmp_path)
    fault = json.loads((tmp_path / "lstm" / "truth.json").read_text())["faults"][run]
    model, batch = zoo["load"](tmp_path / "lstm")
    result = opdiff.compare(
        tmp_path / "lstm" / run, model=model, step=lambda model: zoo["step"](model, batch, True)
    )
    assert result.verdict == ("diverge" if fault else "agree")
    assert all(x.op.startswith(f"model.{fault}.") for x in result.culprits)


def with_functions(between):
    """A network whose `between` is no module. `change` alters the gradient that it sends back."""
    torch = extra("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.GroupNorm(2, 8)
            self.head, self.change = torch.nn.Conv2d(8, 4, 1), None

        def forward(self, x):
            y = self.norm(self.conv(x)).clone()
            if self.change:
                y.register_hook(self.change)
            return self.head(between(torch.nn.functional, y, x))

    return Network()


FUNCTIONS = {
    "relu": lambda f, y, x: f.relu(y),
    "residual": lambda f, y, x: f.relu(y + x),
    "leaky": lambda f, y, x: f.leaky_relu(y, 0.1),
    "clamp": lambda f, y, x: f.relu6(4 * y),
    "pool": lambda f, y, x: f.max_pool2d(y, 2),
    "both": lambda f, y, x: f.max_pool2d(f.relu(y), 2),
}


def stepped(folder, name, seed, change=None):
    torch = extra("torch")
    torch.manual_seed(seed)
    model, x = with_functions(FUNCTIONS[name]), torch.randn(8, 8, 8, 8)
    for side, dtype in (("npu", torch.bfloat16), ("cpu", torch.float32)):
        copied = copy.deepcopy(model).to(dtype)
        copied.change = change if side == "npu" else None
        with opdiff.record(copied, folder / side):
            copied(x.to(dtype)).float().square().sum().backward()
    return opdiff.compare(folder / "npu", folder / "cpu", jobs=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_that_a_tie_in_unseen_code_reroutes_is_no_fault(tmp_path, name, seed):
    result = stepped(tmp_path, name, seed)
    assert (result.verdict, blamed(result)) == ("agree", [])


@pytest.mark.parametrize("name", ["relu", "pool"])
@pytest.mark.parametrize("fault", ["lost", "gain", "spike"])
def test_such_ties_cover_no_other_change_to_the_gradient(tmp_path, name, fault):
    def change(gradient):
        gradient = gradient * (1.2 if fault == "gain" else 1)
        if fault == "lost":
            gradient[-1, -2:] = 0
        if fault == "spike":
            gradient.view(-1)[gradient.abs().argmax()] *= -4
        return gradient

    culprits = stepped(tmp_path, name, 0, change).culprits
    assert [x.op for x in culprits] == ["model.norm.forward.0.grad0"]
