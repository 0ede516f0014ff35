"""Two recordings, and a recording with its model."""

import copy

import pytest

from opdiff import OpdiffError, compare
from opdiff.formats.runs import read_run
from tests.pytorch.models import Net, after, nn, recorded, step, torch


@pytest.fixture(params=["two recordings", "with the model"])
def judged(request, tmp_path):
    def judge(device, work=step, reference=None, reference_work=None):
        actual, reference = recorded(device, tmp_path / "a", work), reference or Net()
        if request.param == "with the model":
            return compare(actual, model=reference, step=reference_work or work, jobs=1)
        return compare(actual, recorded(reference, tmp_path / "r", reference_work or work), jobs=1)

    return judge


def blamed(result):
    return sorted(finding.op for finding in result.culprits)


def test_another_order_of_tokens_is_no_fault(judged):
    device = Net()
    device.a.experts.is_reversed = device.b.experts.is_reversed = True
    assert judged(device).verdict == "agree"


def test_a_small_gain_is_put_in_its_module_and_not_in_its_parent_or_gradients(judged):
    device = Net().bfloat16()
    after(device.b.out, lambda y: y * 1.02)
    result = judged(device)
    assert blamed(result) == ["model.b.out.forward.0"]
    op = next(op for op in result.ops if op.name == "model.b.out.forward.0")
    assert op.parent == "model.b.forward.0" and "models.py:" in op.source
    assert op.source in result.culprits[0].remedy.advice


def test_a_fault_between_modules_is_put_there(judged):
    device = Net()
    device.a.scale = 1.1
    assert blamed(judged(device)) == ["model.a.out.forward.0.input0"]


def test_a_wrong_gradient_is_found_beside_another_modules_wrong_result(judged):
    device = Net()
    after(device.a.qkv, lambda y: y * 1.02)
    after(device.head, lambda y: y.detach() + 1.1 * (y - y.detach()))
    gradients = ["model.head.backward.0", "model.head.bias.grad", "model.head.weight.grad"]
    assert blamed(judged(device)) == ["model.a.qkv.forward.0", *gradients]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_on_either_side_changes_nothing(judged, reentrant):
    result = judged(Net(reentrant), reference=Net(not reentrant))
    assert result.verdict == "agree" and result.coverage.share == 1


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@pytest.mark.parametrize("is_device", [False, True])
def test_a_wrapper_on_one_side_changes_nothing(judged, is_device):
    device, reference = Net(), Net()
    after(device.head, lambda y: y * 1.02)
    sides = (Wrapper(device), reference) if is_device else (device, Wrapper(reference))
    result = judged(sides[0], reference=sides[1])
    assert blamed(result) == ["model.head.forward.0"] and result.coverage.share == 1


def training(rate=1e-3, loses_first=False, optimiser=torch.optim.AdamW):
    def work(model):
        stepper = optimiser(model.parameters(), rate)
        step(model, 1)
        if loses_first:
            model.head.bias.grad = None
        step(model, 2)
        stepper.step()

    return work


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_healthy_step_with_two_micro_batches_and_adam_agrees(judged, dtype):
    assert judged(Net().to(dtype), training()).verdict == "agree"


def test_lost_accumulation_is_put_in_the_total_gradient(judged):
    result = judged(Net(), training(loses_first=True), reference_work=training())
    assert blamed(result) == ["model.head.bias.grad.total.0"]
    assert "zero_grad" in result.culprits[0].remedy.advice


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.SGD])
def test_another_learning_rate_is_put_in_the_optimiser(judged, optimiser):
    ours, theirs = (training(rate, optimiser=optimiser) for rate in (2e-3, 1e-3))
    result = judged(Net(), ours, reference_work=theirs)
    assert {finding.op_type for finding in result.culprits} == {"OptimizerStep"}


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), 2, groups=2),
        lambda: nn.GroupNorm(2, 4),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.BatchNorm2d(4).eval(),
        lambda: nn.LayerNorm(9),
        lambda: nn.AvgPool2d(3, 2, 1),
        lambda: nn.MaxPool2d(3, 2, 1),
        lambda: nn.GELU("tanh"),
    ],
)
def test_standard_layers_are_replayed_as_pytorch_computes_them(tmp_path, layer):
    def work(model):
        torch.manual_seed(1)
        result = model(torch.randn(3, 4, 9, 9, requires_grad=True))
        (result * torch.randn(result.shape)).sum().backward()

    model = layer()
    result = compare(*(recorded(copy.deepcopy(model), tmp_path / x, work) for x in "ar"), jobs=1)
    computing = [op for op in result.ops if op.check and op.type != "Functional"]
    assert result.verdict == "agree" and len(computing) > 2
    assert {op.basis for op in computing if op.type not in ("Data", "Variable")} == {"operator"}


def test_replay_leaves_the_model_its_optimiser_and_the_random_numbers_as_they_were(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    x, device = torch.randn(32, 4), copy.deepcopy(model)
    optimisers = {each: torch.optim.Adam(each.parameters()) for each in (model, device)}

    def work(model):
        model.train()(x).square().sum().backward()
        optimisers[model].step()

    actual = recorded(device, tmp_path, work)
    model[0].weight.grad = gradient = torch.ones(4, 4)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert not compare(actual, model=model, step=work, jobs=1).culprits
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is gradient and model[0].bias.grad is None
    assert not model.training and not optimisers[model].state
    assert torch.equal(random, torch.get_rng_state())


def test_dropout_inside_a_module_is_not_blamed(judged):
    x = torch.randn(4, 6, 8)
    device = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    reference = copy.deepcopy(device)
    assert not judged(device, lambda model: (model(x) * x).sum().backward(), reference).culprits


def test_a_compiled_model_pairs_with_its_original_and_says_what_is_not_seen(judged):
    result = judged(torch.compile(Net(), backend="eager"))
    assert result.verdict == "agree" and "torch.compile" in result.notes[0]


def test_tensors_that_differ_in_one_element_do_not_share_a_file(tmp_path):
    def work(model):
        for place in (0, 1001, 1002, 1001):
            model(torch.zeros(1 << 14).index_fill(0, torch.tensor(place), 1))

    run = read_run(recorded(nn.Identity(), tmp_path, work))
    saved = [run.find(f"model.forward.{number}").outputs[0] for number in range(4)]
    assert [x.read().argmax() for x in saved] == [0, 1001, 1002, 1001]
    assert len({x.path for x in saved}) == 3


def test_weights_that_are_a_little_off_are_not_hidden_by_the_replay(tmp_path):
    device = Net().bfloat16()
    device.head.weight.data *= 1.03
    result = compare(recorded(device, tmp_path), model=Net(), step=step, jobs=1)
    assert blamed(result) == ["model.head.weight"]
    assert "state_dict" in result.culprits[0].remedy.advice


def test_a_weight_is_blamed_well_within_the_tolerance_of_a_whole_network(judged):
    device = Net().bfloat16()
    device.head.weight.data += 0.1 * device.head.weight.data.roll(1)
    assert blamed(judged(device)) == ["model.head.weight"]


def test_a_model_without_its_step_is_refused(tmp_path):
    with pytest.raises(OpdiffError, match="step="):
        compare(tmp_path, model=Net())


def test_recording_leaves_a_weights_memory_free_to_be_resized_as_fsdp_needs(tmp_path):
    recorded(model := Net(), tmp_path)
    assert model.head.weight.untyped_storage().resizable()
