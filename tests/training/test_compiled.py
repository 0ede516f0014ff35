"""Compiled against eager."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from opdiff import check, compare, record
from tests.pytorch.models import nn, torch
from tests.training.loops import batch, compared, found, mlp, stepping


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def replacing_silu(other):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is nn.functional.silu:
                node.target, node.kwargs = other, {}
        graph.recompile()
        return graph.forward

    return backend


def steeper(x):
    return (y := nn.functional.silu(x)).detach() + 1.2 * (y - y.detach())


def whole(model, backend):
    return torch.compile(model, backend=backend)


def by_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


@pytest.mark.parametrize("compiled", [whole, by_forward])
def test_a_wrong_compiler_is_put_in_its_module(tmp_path, compiled):
    device = compiled(mlp(), replacing_silu(nn.functional.gelu))
    result = compared(tmp_path, device, stepping(), stepping())
    assert found(result) == [("model.2.forward.0", "compiled")]


def test_a_wrong_gradient_is_found_where_only_the_caller_is_compiled(tmp_path):
    def step(model):
        torch.compile(lambda x: model(x), backend=replacing_silu(steeper))(batch()).sum().backward()

    result = compared(tmp_path, mlp(), step, lambda model: model(batch()).sum().backward())
    assert found(result) == [("model.2.forward.0", "compiled")]
    assert "the gradients of model.2 are 20% off" in result.culprits[0].evidence


def test_check_finds_it_and_leaves_the_model_compiled(tmp_path):
    device = whole(mlp(), replacing_silu(nn.functional.gelu))
    before = device(batch())
    with check(tmp_path) as run:
        device(batch())
    assert found(run.result) == [("model.2", "compiled")] and run.result.verdict == "diverge"
    assert torch.equal(device(batch()), before) and not torch.allclose(before, mlp()(batch()))


def test_the_trial_leaves_no_trace_and_random_numbers_leave_it_open():
    def run(is_checked):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout())
        if not is_checked:
            return model(batch()), model.state_dict(), torch.get_rng_state()
        with check() as checked:
            result = whole(model, "eager")(batch())
        assert checked.result.verdict == "inconclusive" and "compile" in checked.result.summary
        assert model[0].weight.grad is None
        return result, model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_blocks_that_overlap_leave_pytorch_as_it_was(tmp_path):
    """As those of two threads do: the first to begin is the first to end."""
    device, call = whole(mlp(), replacing_silu(nn.functional.gelu)), nn.Module.__call__
    before, other = device(batch()), mlp()
    with ExitStack() as first:
        first.enter_context(record(other, tmp_path / "other"))
        with record(device, tmp_path / "npu"):
            other(batch())
            first.close()
            assert torch.equal(device(batch()), mlp()(batch()))
    assert torch.equal(device(batch()), before) and nn.Module.__call__ is call
    with record(other, tmp_path / "gpu"):
        other(batch())
    result = compare(tmp_path / "npu", tmp_path / "gpu", jobs=1)
    assert found(result) == [("model.2.forward.0", "compiled")]


def test_a_trial_that_ran_uncompiled_clears_nothing(tmp_path):
    device = whole(mlp(), replacing_silu(nn.functional.gelu))
    with record(device, tmp_path / "outer"):
        result = compared(tmp_path, device, stepping(), stepping())
    assert result.verdict == "inconclusive" and "compile" in result.summary


def test_a_compiler_that_fails_on_a_part_does_not_clear_the_whole(tmp_path):
    def backend(graph, inputs):
        assert len(graph.graph.nodes) > 8
        return replacing_silu(nn.functional.gelu)(graph, inputs)

    result = compared(tmp_path, whole(mlp(), backend), stepping(), stepping())
    assert found(result) == [("model.forward.0", "compiled")]


def test_the_compiler_may_be_loaded_only_within_the_block(tmp_path):
    script = """
import sys, torch, opdiff
model = torch.nn.Sequential(torch.nn.ReLU())
for name in ("gpu", "npu"):
    with opdiff.record(model, name):
        assert "torch._dynamo" not in sys.modules
        wrong = lambda graph, inputs: lambda x: [x.abs()]
        (torch.compile(model, backend=wrong) if name == "npu" else model)(torch.linspace(-1, 1, 9))
assert opdiff.compare("npu", "gpu", jobs=1).culprits[0].cause == "compiled"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
