import runpy

import pytest

import opdiff
from tests.pytorch.models import Device, Net, aten, nn, step, torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_healthy_step_agrees_and_gives_the_same_weights(dtype):
    def train(model):
        step(model)
        torch.optim.AdamW(model.parameters(), foreach=True).step()
        return model.state_dict()

    plain = train(Net().to(dtype))
    model = Net().to(dtype)
    with opdiff.check() as run:
        checked = train(model)
    assert run.result.verdict == "agree" and not run.result.tensors
    assert {"aten.mm", "aten._foreach_addcdiv"} <= {x.type for x in run.result.ops if x.basis}
    torch.testing.assert_close(checked, plain, rtol=0, atol=0)


def test_a_wrong_backward_kernel_is_named_with_its_module_line_and_reproducer(tmp_path, capsys):
    model = Net().bfloat16()
    with Device(aten.silu_backward, lambda y: y * 1.03), opdiff.check(tmp_path) as run:
        step(model)
    result = opdiff.load_report(run.result.files["json"])
    (culprit,) = result.culprits
    assert culprit.op == "model.b.experts.act.backward.aten.silu_backward.0"
    assert (culprit.cause, culprit.effect) == ("scale", None)
    assert result.coverage.activations == len(result.ops) > 50
    op = next(op for op in result.ops if op.name == culprit.op)
    assert op.parent == "model.b.experts.act" and "models.py:" in op.source
    script = tmp_path / "operators" / "1" / "reproduce.py"
    assert str(script) in culprit.remedy.advice and "opdiff" not in script.read_text()
    runpy.run_path(str(script))
    recorded, now = (float(x.split()[3][:-1]) for x in capsys.readouterr().out.splitlines()[1:])
    assert 2.5 < recorded < 3.5 and now < 0.5


@pytest.mark.parametrize(
    ("change", "calls", "verdict"),
    [(1.1, 3, "agree"), (1.1, None, "diverge"), (torch.nan, 3, "diverge")],
)
def test_later_calls_are_passed_over_unless_they_make_the_first_nan(
    tmp_path, change, calls, verdict
):
    x = torch.randn(64)
    with (
        Device(aten.tanh_, lambda y: y.mul_(change), 5),
        opdiff.check(tmp_path, calls=calls) as run,
    ):
        for _ in range(8):
            x.tanh_()
    assert run.result.verdict == verdict


def test_a_block_that_fails_leaves_no_earlier_answer(tmp_path):
    with opdiff.check(tmp_path) as run:
        torch.ones(4).tanh()
    assert run.result.verdict == "agree"
    with pytest.raises(ZeroDivisionError), opdiff.check(tmp_path):
        raise ZeroDivisionError
    assert not (tmp_path / "report.json").exists() and any(tmp_path.glob("report_*.json"))


def test_a_nan_that_the_cpu_makes_too_is_only_noted():
    with opdiff.check() as run:
        torch.tensor([-1.0, 1.0]).log()
    assert run.result.verdict == "agree" and "aten.log.0 made the first NaN" in run.result.notes[0]


@pytest.mark.parametrize(("indices", "verdict"), [([2, 0], "agree"), ([0, 1], "diverge")])
def test_equal_scores_may_rank_either_way(tmp_path, indices, verdict):
    scores, indices = torch.tensor([3.0, 1.0, 3.0]), torch.tensor(indices)
    with Device(aten.topk, lambda y: (y[0], indices)), opdiff.check(tmp_path) as run:
        scores.topk(2)
    assert run.result.verdict == verdict


def test_another_librarys_operator_is_listed_unless_it_has_a_reference(tmp_path):
    x = torch.randn(64)
    with torch.library._scoped_library("vendor", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2.1, "CPU")
        with opdiff.check() as run:
            torch.ops.vendor.twice(x)
        assert run.result.verdict == "inconclusive"
        assert "vendor.twice" in run.result.to_check[0].remedy.advice
        with opdiff.check(tmp_path, references={"vendor.twice": lambda x: x * 2}) as run:
            torch.ops.vendor.twice(x)
        assert [x.op_type for x in run.result.culprits] == ["vendor.twice"]


def test_the_npu_references_match_pytorchs_own_functions():
    from opdiff.frameworks import torch_npu_ops  # it needs PyTorch, which may be absent

    torch.manual_seed(0)
    same, functional = torch.testing.assert_close, nn.functional
    x, gamma = torch.randn(2, 5, 8), torch.randn(8)
    same(torch_npu_ops.rms_norm(x, gamma, 1e-3), functional.rms_norm(x, (8,), gamma, 1e-3))
    same(torch_npu_ops.swiglu(x), functional.silu(x[..., :4]) * x[..., 4:])
    angles = torch.randn(5, 4)
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(5, 4), angles)
    both = angles.repeat(1, 2)
    same(
        torch_npu_ops.rotary_mul(x, both.cos(), both.sin()),
        torch.cat([turned.real, turned.imag], -1),
    )


def test_a_fault_in_the_last_part_of_a_large_result_is_found(tmp_path):
    def spoiled(y):
        y[-1, -64:] *= 1.5
        return y

    x = torch.randn(3, 1 << 18)
    with Device(aten.tanh, spoiled), opdiff.check(tmp_path) as run:
        x.tanh()
    assert run.result.verdict == "diverge"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_kernels_own_memory_is_neither_compared_nor_given_to_a_wider_kernel(dtype):
    torch.manual_seed(0)
    for _ in range(3):  # by when that memory holds something
        layer, x = nn.LSTM(32, 32, 2).to(dtype), torch.randn(40, 2, 32).to(dtype)
        with opdiff.check() as run:
            layer(x)[0].float().square().sum().backward()
        assert run.result.verdict != "diverge"
        assert dtype is torch.bfloat16 or run.result.verdict == "agree"
