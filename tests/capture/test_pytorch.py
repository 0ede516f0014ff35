import copy

import numpy as np
import pytest

from opdiff.api.compare import compare
from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import OpdiffError
from opdiff.formats.runs import read_run
from opdiff.formats.torch_file import read_tensor
from opdiff.tools.record import record
from tests.capture.runs import arrays
from tests.support import extra

torch = extra("torch")
nn = torch.nn


class Block(nn.Module):
    """With a batch of sequences, Linear returns a view, which ReLU then changes in place."""

    def __init__(self, inplace):
        super().__init__()
        self.a, self.b, self.side = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.relu, self.skip, self.inplace = nn.ReLU(inplace), nn.Identity(), inplace

    def forward(self, x):
        y = self.b(self.relu(self.a(x)))
        rest = self.side(self.skip(x))
        return self.relu(y.add_(rest) if self.inplace else y + rest)


def network(inplace=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), Block(inplace), nn.Flatten(), nn.Linear(12, 2))


def batch():
    return torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(1))


def train(model, folder, x=None):
    with record(model, folder):
        model(batch() if x is None else x).float().square().sum().backward()
    return folder


def outline(folder):
    run = read_run(folder)
    return [(op.name, [*op.inputs], [*op.outputs], run.graph.ops[op.name].inputs) for op in run.ops]


def test_recording_changes_no_result_and_leaves_no_hook(tmp_path):
    model, plain = network(), network()
    plain(batch()).square().sum().backward()
    saved = arrays(train(model, tmp_path))
    for (name, weight), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert torch.equal(weight.grad, expected.grad)
        np.testing.assert_array_equal(saved[f"model.{name}.grad:0"], expected.grad)
    files = sorted(tmp_path.iterdir())
    model(batch() + 1).sum().backward()
    assert sorted(tmp_path.iterdir()) == files


def test_gradients_beside_in_place_operators_are_those_of_pytorchs_hooks_without_them(tmp_path):
    plain, expected = network(inplace=False), {}
    for name in ("1", "1.a", "1.b", "1.side", "2", "3"):
        plain.get_submodule(name).register_full_backward_hook(
            lambda _, sent, received, name=name: expected.update({name: (sent[0], received[0])})
        )
    plain(batch()).square().sum().backward()
    run = read_run(train(network(), tmp_path))
    for name, (sent, received) in expected.items():
        op = run.find(f"model.{name}.backward.0")
        np.testing.assert_allclose(op.outputs[0].read(), sent, atol=1e-6, err_msg=name)
        np.testing.assert_allclose(op.inputs[0].read(), received, atol=1e-6, err_msg=name)
    forward, backward = run.find("model.1.relu.forward.0"), run.find("model.1.relu.backward.0")
    before = forward.inputs[0].read()
    assert before.min() < 0
    np.testing.assert_array_equal(
        backward.outputs[0].read(), backward.inputs[0].read() * (before > 0)
    )


def test_each_input_is_its_producers_output_and_producers_come_first(tmp_path):
    run = read_run(train(network(), tmp_path))
    place = {op.name: number for number, op in enumerate(run.ops)}
    for op in run.ops:
        producers = run.graph.ops[op.name].inputs
        assert all(place[port.op] < place[op.name] for port in producers)
        for slot, tensor in op.inputs.items():
            assert tensor == run.find(producers[slot].op).outputs[producers[slot].slot]
    addition = run.graph.ops["model.1.relu.forward.1.input0"]
    assert [port.op for port in addition.inputs] == [
        "model.1.b.forward.0",
        "model.1.side.forward.0",
    ]


def test_another_precision_keeps_its_dtype_and_records_the_same_outline(tmp_path):
    narrow = train(network().bfloat16(), tmp_path / "narrow", batch().bfloat16())
    assert read_run(narrow).find("model.3.forward.0").outputs[0].dtype.name == "bfloat16"
    with torch.autocast("cpu"):
        mixed = train(network(), tmp_path / "mixed")
    wide = train(network(), tmp_path / "wide")
    assert sorted(outline(narrow)) == sorted(outline(mixed)) == sorted(outline(wide))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_has_the_same_forward_dataflow(tmp_path, mode):
    model = network()
    with mode(), record(model, tmp_path / "inference"):
        model(batch())
    forward = outline(tmp_path / "inference")
    trained = outline(train(model, tmp_path / "training"))[: len(forward)]
    assert [op[:3] for op in forward] == [op[:3] for op in trained]
    assert forward[-2] == trained[-2]


def test_a_transformer_records_weights_used_outside_their_module_and_names_its_dropout(tmp_path):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    run = read_run(train(model, tmp_path))
    assert run.find("model.self_attn.out_proj.weight.grad")
    assert "ran: model.self_attn, model.dropout1, model.dropout, model.dropout2." in run.notes[0]
    assert not read_run(train(model.eval(), tmp_path / "eval")).notes


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_an_optimiser_step_run_as_without_recording(tmp_path, reentrant):
    def two_steps(model):
        optimiser = torch.optim.Adam(model.parameters(), foreach=True)
        for _ in range(2):
            x = batch().requires_grad_()
            extra("torch.utils.checkpoint").checkpoint(
                model, x, use_reentrant=reentrant
            ).sum().backward()
            optimiser.step()

    model = network()
    two_steps(plain := copy.deepcopy(model))
    with record(model, tmp_path):
        two_steps(model)
    assert torch.equal(model[0].weight, plain[0].weight)
    assert "model.0.weight.grad:0" in arrays(tmp_path)


def test_a_model_that_never_ran_or_failed_leaves_nothing(tmp_path):
    model = network()
    with pytest.raises(OpdiffError, match="did not run"), record(model, tmp_path):
        pass
    with pytest.raises(RuntimeError, match="shapes"), record(model, tmp_path):
        model(torch.ones(1, 2, 4))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1],
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1, 2, 3],
        lambda x: x[:, ::2, 1:],
        lambda x: x[0, :1].expand(3, 4),
        lambda x: x[:0],
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_a_saved_tensor_is_read_without_pytorch_whatever_its_strides(tmp_path, view, dtype):
    tensor = view(torch.arange(24).reshape(2, 3, 4).to(getattr(torch, dtype)))
    torch.save(tensor, path := tmp_path / "x.pt")
    assert (
        read_tensor(str(path), BY_NAME[dtype], tuple(tensor.shape)).read().tolist()
        == tensor.tolist()
    )
    assert read_tensor(str(path), BY_NAME[dtype], (7,)).damaged


class Skewed(torch.autograd.Function):
    """Right going forward, and a fifth too large going back."""

    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient * 1.2)


def faulty(module, forward):
    model = network()
    broken = model.get_submodule(module)
    broken.forward = lambda x: forward(broken, x)
    return model


@pytest.mark.parametrize(
    ("module", "forward", "culprit"),
    [
        ("1.b", lambda m, x: nn.Linear.forward(m, x) * 1.2, "model.1.b.forward.0"),
        ("1.side", lambda m, x: nn.Linear.forward(m, Skewed.apply(x)), "model.1.side.backward.0"),
        (
            "1.b",
            lambda m, x: nn.functional.linear(x, Skewed.apply(m.weight), m.bias),
            "model.1.b.weight.grad",
        ),
        (
            "1",
            lambda m, x: m.relu(m.b(m.relu(m.a(x))) - m.side(m.skip(x))),
            "model.1.relu.forward.1.input0",
        ),
    ],
)
def test_comparing_two_recordings_blames_only_the_fault(tmp_path, module, forward, culprit):
    actual = train(faulty(module, forward), tmp_path / "actual")
    result = compare(actual, train(network(), tmp_path / "reference"))
    assert result.verdict == "diverge"
    assert [finding.op for finding in result.culprits] == [culprit]


def test_a_healthy_step_in_bfloat16_agrees_with_float32(tmp_path):
    actual = train(network().bfloat16(), tmp_path / "actual", batch().bfloat16())
    assert compare(actual, train(network(), tmp_path / "reference")).verdict == "agree"


def test_other_weights_are_blamed_rather_than_the_module_that_uses_them(tmp_path):
    model = network()
    model[3].weight.data *= 2
    result = compare(train(model, tmp_path / "actual"), train(network(), tmp_path / "reference"))
    assert [finding.op for finding in result.culprits] == ["model.3.weight"]
