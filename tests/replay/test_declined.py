"""A replay that cannot be made has its reason. One that fails in another way stops the run."""

import numpy as np
import pytest

import opdiff
from opdiff.diagnosis.evidence.replaying import Replayer
from opdiff.replay.sources import integer_kernels
from opdiff.replay.sources.compiled import backend, guesses
from tests.diagnosis.runs import HandMade, compared, demo_emulator, half, normal
from tests.support import extra

X = normal(8, 16).astype(np.float16).astype(np.float32)
ERRORS = pytest.mark.parametrize("error", [TypeError, ValueError, KeyError, IndexError])


def failing(error):
    def kernel(*_, **__):
        raise error("planted")

    return kernel


def test_each_computing_operator_has_an_own_error_or_a_reason(tmp_path, monkeypatch):
    seen, own_errors = {}, Replayer.own_errors

    def watched(self, steps):
        found = own_errors(self, steps)
        seen.update({port.op: reason.code for port, reason in self.declined.items()})
        assert [port.op for port in found] == ["sound"]
        return found

    monkeypatch.setattr(Replayer, "own_errors", watched)
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    run.add("sound", "Neg", ["x"], half(-X)).add("custom", "Custom", ["x"], half(X * X))
    run.add("hidden", "Custom", ["x"], half(X), dumped=False)
    run.add("reader", "Neg", ["hidden"], half(-X), with_inputs=False)
    run.add("product", "MatMul", ["x"], half(X))
    run.add("odd", "Muls", ["x"], half(2 * X), attrs={"value": "two"})
    run.add("guessed", "Softmax", ["x"], half(X)).add("misnamed", "Tanh", ["x"], half(X))
    run.compare(jobs=1)
    assert seen == {
        "custom": "declined.type",
        "reader": "declined.input",
        "product": "declined.weights",
        "odd": "declined.attribute",
        "guessed": "declined.no_guess_fits",
        "misnamed": "declined.not_the_reference",
    }


def compare_flags(folder):
    return "compare", "-m", folder / "npu", "-g", folder / "reference", "-out", folder / "out"


@pytest.fixture(scope="module")
def negations(tmp_path_factory):
    """Enough operators for two processes."""
    run = HandMade(tmp_path_factory.mktemp("negations")).add("x", "Data", [], half(X))
    for number in range(40):
        run.add(f"neg{number}", "Neg", ["x"], half(-X))
    assert run.add("softmax", "Softmax", ["x"], half(X)).compare().verdict == "agree"
    return run.folder


@ERRORS
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_compiled_kernel_that_fails_is_an_internal_error(
    negations, cli, monkeypatch, error, jobs
):
    monkeypatch.delenv("OPDIFF_DEBUG")
    monkeypatch.setitem(backend.REPLAYS, "Neg", failing(error))
    done = cli(*compare_flags(negations), "-f", negations / "graph.json", "--jobs", jobs)
    assert done.code == 2
    assert error.__name__ in done.err


@ERRORS
def test_so_is_a_guess_that_fails(negations, monkeypatch, error):
    monkeypatch.setitem(guesses._GUESSES, "Softmax", failing(error))
    with pytest.raises(error, match="planted"):
        opdiff.compare(negations / "npu", negations / "reference", negations / "graph.json")


@ERRORS
def test_so_is_a_models_node_that_fails_on_a_thread(tmp_path, monkeypatch, error):
    from opdiff.replay.runners.onnx_network import OnnxNetwork

    demo_emulator().write_run(tmp_path)
    monkeypatch.setattr(OnnxNetwork, "trial", failing(error))
    with pytest.raises(error, match="planted"):
        compared(tmp_path, model=True, jobs=2)


@ERRORS
def test_so_is_a_recorded_layer_that_fails(tmp_path, monkeypatch, error):
    from opdiff.replay.runners.pytorch.layers import Linear

    torch = extra("torch")
    model = torch.nn.Sequential(torch.nn.Linear(16, 4))
    for side in ("a", "b"):
        with opdiff.record(model, tmp_path / side):
            model(torch.from_numpy(X))
    monkeypatch.setattr(Linear, "forward", failing(error))
    with pytest.raises(error, match="planted"):
        opdiff.compare(tmp_path / "a", tmp_path / "b")


@ERRORS
def test_so_is_an_integer_kernel_that_fails(tmp_path, monkeypatch, error):
    demo_emulator(int8=True).write_run(tmp_path)
    monkeypatch.setattr(integer_kernels, "_restated", failing(error))
    with pytest.raises(error, match="planted"):
        compared(tmp_path)
