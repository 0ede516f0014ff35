"""A folder from `opdiff.record` against the statistics of the same step."""

import pytest

import opdiff
from tests.summaries.dumps import Dump, blamed, leaf

torch = pytest.importorskip("torch")


def described(*tensors):
    return [leaf(x.detach().numpy()) for x in tensors]


@pytest.fixture
def sides(tmp_path):
    """Two layers share a weight. A softmax over the rows cancels the second one's bias."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16))
    model[1].weight = model[0].weight
    x, target = torch.randn(24, 16, requires_grad=True), torch.randn(24, 16)
    with opdiff.record(model, tmp_path / "recorded"):
        (model(x).softmax(0) * target).sum().backward()

    values = [x, middle := model[0](x), model[1](middle)]
    gradients = torch.autograd.grad((values[2].softmax(0) * target).sum(), values)
    dump = Dump()
    for n in (0, 1):
        given, result = described(values[n]), described(values[n + 1])
        weights = dict(zip(("weight", "bias"), described(*model[n].parameters()), strict=True))
        call = {"input_args": given, "output": result, "parameters": weights}
        dump.data[f"Module.{n}.Linear.forward.0"] = call
    for n in (1, 0):
        bias = gradients[n + 1].flip(0).cumsum(0)[-1]  # in another order
        own = {"weight": described(model[n].weight.grad), "bias": described(bias)}
        dump.data[f"Module.{n}.Linear.parameters_grad.0"] = own
        call = {"input": described(gradients[n + 1]), "output": described(gradients[n])}
        dump.data[f"Module.{n}.Linear.backward.0"] = call
    return dump, tmp_path / "recorded"


@pytest.mark.parametrize("order", [1, -1])
def test_tied_weights_and_sums_of_zero_agree(tmp_path, sides, order):
    folders = sides[0].write(tmp_path / "dump"), sides[1]
    assert opdiff.compare(*folders[::order]).verdict == "agree"


@pytest.mark.parametrize("order", [1, -1])
def test_a_gradient_of_its_own_that_the_recording_lacks_is_found(tmp_path, sides, order):
    sides[0].data["Module.1.Linear.parameters_grad.0"]["weight"][0]["Norm"] *= 2
    folders = sides[0].write(tmp_path / "dump"), sides[1]
    assert [cause for _, cause in blamed(opdiff.compare(*folders[::order]))] == ["no_gradient"]
