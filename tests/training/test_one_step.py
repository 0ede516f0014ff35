"""Updates, settings and bits, in one recorded step."""

import json

import pytest

from opdiff import OpdiffError, compare, record
from tests.pytorch.models import after, nn, torch
from tests.training.loops import batch, compared, found, mlp, stepping

optim, FIRST = torch.optim, "model.0.weight.step.0"


def altered(kind, change):
    """An optimiser whose settings and state are right, and whose kernel is not."""

    class Altered(kind):
        def step(self):
            weights = [(x, x.detach().clone()) for x in self.param_groups[0]["params"]]
            kind.step.__wrapped__(self) if getattr(kind.step, "hooked", False) else kind.step(self)
            for weight, before in weights:
                weight.data.copy_(change(before, weight.data))

    return Altered


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.RMSprop])
def test_a_healthy_update_agrees(tmp_path, kind, is_mixed):
    result = compared(tmp_path, mlp(), stepping(kind, is_mixed, lr=1e-4), stepping(kind, lr=1e-4))
    assert result.verdict == "agree"


@pytest.mark.parametrize("gain", [0, 5, -1])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.RMSprop])
def test_an_update_of_another_size_is_one_finding(tmp_path, kind, gain):
    wrong = altered(kind, lambda before, after: before + gain * (after - before))
    result = compared(tmp_path, mlp(), stepping(wrong, True, lr=1e-4), stepping(kind, lr=1e-4))
    assert found(result) == [(FIRST, "update")]


def test_a_kernel_that_drops_the_weight_decay_is_found(tmp_path):
    wrong = altered(optim.AdamW, lambda before, after: after + 1e-5 * before)
    ours, theirs = (stepping(x, lr=1e-4, weight_decay=0.1) for x in (wrong, optim.AdamW))
    assert found(compared(tmp_path, mlp(), ours, theirs)) == [(FIRST, "update")]


def test_an_optimiser_that_never_runs_does_not_agree(tmp_path):
    def idle(model):
        (model(batch()) - batch().roll(1, 1)).square().mean().backward()

    assert compared(tmp_path, mlp(), idle, stepping()).verdict != "agree"


@pytest.mark.parametrize("other", [{"lr": 5e-3}, {"weight_decay": 0.0}, {"betas": (0.9, 0.95)}])
def test_another_setting_of_the_optimiser_is_one_finding(tmp_path, other):
    result = compared(tmp_path, mlp(), stepping(**other), stepping())
    assert found(result) == [(FIRST, "setting")]
    assert f"{next(iter(other))} is " in result.culprits[0].evidence


def test_another_kernel_of_the_optimiser_is_no_fault(tmp_path):
    assert compared(tmp_path, mlp(), stepping(fused=True), stepping()).verdict == "agree"


def test_lost_updates_are_a_fault_unless_the_reference_loses_them_too(tmp_path):
    step = stepping(lr=1e-5)
    result = compared(tmp_path, mlp().bfloat16(), step, step)
    assert found(result) == [(FIRST, "lost_update")]
    assert "float32" in result.culprits[0].remedy.advice
    assert "dtype is bfloat16 (the reference has float32)" in result.notes[-1]
    result = compared(tmp_path, mlp().bfloat16(), step, step, mlp().bfloat16())
    assert result.verdict == "agree" and "is lost" in result.notes[0]


def test_one_setting_of_many_modules_is_one_finding(tmp_path):
    def norms(eps):
        return nn.Sequential(*(nn.LayerNorm(16, eps) for _ in range(3)))

    def step(model):
        model(batch())

    (culprit,) = compared(tmp_path, norms(0.05), step, step, norms(1e-5)).culprits
    assert culprit.op == "model.0.forward.0"
    assert "eps is 0.05" in culprit.evidence and "model.2.forward.0" in culprit.evidence


def test_another_seed_is_one_finding(tmp_path):
    for seed in (1, 2):
        torch.manual_seed(seed)
        with record(model := nn.Linear(16, 16), tmp_path / str(seed)):
            model(batch())
    (culprit,) = compare(tmp_path / "1", tmp_path / "2", jobs=1).culprits
    assert "initial_seed is 1" in culprit.evidence


def test_only_the_listed_variables_of_the_environment_are_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
    monkeypatch.setenv("HCCL_TOKEN", "secret")
    with record(model := mlp(), tmp_path):
        model(batch())
    text = (tmp_path / "opdiff_setup.json").read_text()
    assert "true" in json.loads(text)["settings"]["HCCL_DETERMINISTIC"] and "secret" not in text


def test_a_damaged_setup_is_named_and_a_missing_one_is_not_needed(tmp_path):
    compared(tmp_path, mlp(), stepping(), stepping())
    (path := tmp_path / "npu/opdiff_setup.json").write_text('{"compilation": {"faults": [1]}}')
    with pytest.raises(OpdiffError, match=r"opdiff_setup\.json"):
        compare(tmp_path / "npu", tmp_path / "gpu", jobs=1)
    path.unlink()
    assert compare(tmp_path / "npu", tmp_path / "gpu", jobs=1).verdict == "agree"


def test_the_first_call_with_other_bits_is_named_and_not_its_parent(tmp_path):
    device = mlp()
    after(device[1], lambda y: y * (1 + 2**-22))
    result = compared(tmp_path, device, stepping(), stepping())
    assert result.verdict == "agree" and result.notes[0].startswith(
        "model.1.forward.0 is the first"
    )
    result = compare(tmp_path / "npu", tmp_path / "gpu", jobs=1, tolerance=0)
    assert found(result) == [("model.1.forward.0", "nondeterministic")]
    assert compared(tmp_path, mlp(), stepping(), stepping(), tolerance=0).verdict == "agree"


class OwnNorm(nn.Module):
    def __init__(self, variance_epsilon):
        super().__init__()
        self.variance_epsilon = variance_epsilon

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


def test_another_epsilon_has_its_own_cause_with_the_model_too(tmp_path):
    def step(model):
        return model(batch())

    with record(device := nn.Sequential(OwnNorm(0.1)), tmp_path):
        step(device)
    result = compare(tmp_path, model=nn.Sequential(OwnNorm(1e-6)), step=step)
    assert found(result) == [("model.0.forward.0", "epsilon")]
