"""`check` with torch_npu's conventions. The operators are stand-ins: no NPU confirmed them."""

from contextlib import nullcontext

import pytest

import opdiff
from tests.pytorch import npu_stand_ins as npu
from tests.pytorch.models import Device, aten, nn, recorded, torch

forms = pytest.importorskip("opdiff.frameworks.torch_npu_ops")
same = torch.testing.assert_close
TOKEN = torch.ones(16, 16).triu(1).bool()  # the mask that the sparse modes from 2 on are given
LAID_OUT = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda x: x.transpose(1, 2).flatten(0, 1),
}


def heads(rows=6, columns=6, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(2, *x, 8).to(dtype) for x in ((4, rows), (2, columns), (2, columns))]


def checked(work, device=None, operator=None, change=None):
    fault = Device(operator, change) if operator else nullcontext()
    with device or nullcontext(), fault, opdiff.check() as run:
        work()
    return run.result


def gain(slot, factor=1.05):
    return lambda results: tuple(x * factor if k == slot else x for k, x in enumerate(results))


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.parametrize("layout", LAID_OUT)
@pytest.mark.parametrize(
    ("mode", "band", "seen"),
    [
        (0, {"next_tockens": 1}, torch.ones(4, 6).tril(1)),
        (1, {}, 1 - torch.eye(4, 6)),
        (2, {}, torch.ones(4, 6).tril()),
        (3, {}, torch.ones(4, 6).tril(2)),
        (4, {"pre_tockens": 1, "next_tockens": 0}, torch.ones(4, 6).tril(2).triu(1)),
    ],
)
def test_attention_and_its_gradients_match_autograd(layout, mode, band, seen):
    inputs, received, laid_out = heads(4), torch.randn(2, 4, 4, 8), LAID_OUT[layout]
    named = {"atten_mask": TOKEN if mode > 1 else seen == 0, "sparse_mode": mode, **band}
    if layout == "TND":
        named |= {"actual_seq_qlen": [4, 8], "actual_seq_kvlen": torch.tensor([6, 12])}
    given = [*map(laid_out, inputs)]
    result = forms.fusion_attention(*given, 4, layout, scale=0.3, **named)
    same(result, laid_out(npu.attended(*inputs, seen.bool())))
    found = forms.fusion_attention_grad(
        *given, laid_out(received), 4, layout, attention_in=result, scale_value=0.3, **named
    )
    expected = npu.gradients(lambda *x: npu.attended(*x, seen.bool()), inputs, received)
    same(found, [*map(laid_out, expected)])


@pytest.mark.parametrize("layout", ["BSH", "BNSD", "TND"])
@pytest.mark.parametrize("cache", [None, "BSH", "BNSD"])
def test_a_decoding_step_reads_each_sequences_own_keys(layout, cache):
    (query, *stored), lengths = heads(1), [6, 3]
    expected = npu.attended(query, *stored, (torch.arange(6) < torch.tensor([[[[6]]], [[[3]]]])))
    named = {
        "actual_seq_lengths_kv": lengths,
        "actual_seq_lengths": [1, 2 if layout == "TND" else 1],
    }
    if cache:  # blocks of two keys, stored last first
        blocks = (x.unflatten(2, (3, 2)).transpose(1, 2).flatten(0, 1).flip(0) for x in stored)
        stored = [*map(LAID_OUT[cache], blocks)]
        named["block_table"] = torch.tensor([[5, 4, 3], [2, 1, -1]], dtype=torch.int32)
    else:
        stored = [*map(LAID_OUT[layout], stored)]
        named["actual_seq_lengths_kv"] = [6, 9] if layout == "TND" else lengths
    found, _ = forms.infer_attention(
        LAID_OUT[layout](query), *stored, num_heads=4, scale=0.3, input_layout=layout, **named
    )
    same(found, LAID_OUT[layout](expected))


def test_inference_gives_another_layout_and_the_softmaxs_sum():
    query, key, value = heads(1)
    hidden = torch.tensor([[False] * 6, [False] * 4 + [True] * 2])
    found, sums = forms.infer_attention(
        query * 0, key, value, atten_mask=hidden, num_heads=4, input_layout="BNSD_BSND",
        softmax_lse_flag=True,
    )  # fmt: skip
    same(found[1, 0, 3], value[1, 1, :4].mean(0))
    same(sums.exp().flatten(), torch.tensor([6.0] * 4 + [4.0] * 4))


@pytest.mark.parametrize(
    "named",
    [
        {"keep_prob": 0.9},
        {"sink": torch.ones(4)},
        {"atten_mask": TOKEN, "sparse_mode": 5},
        {"atten_mask": torch.ones(6, 6)},
        {"atten_mask": torch.zeros(6, 6), "next_tockens": 0},
        {"attention_in": torch.ones(2, 4, 6, 8)},
    ],
    ids=["dropout", "sink", "prefix", "no key", "mask against band", "ring"],
)
def test_a_use_that_is_not_covered_is_declined(named):
    with pytest.raises(NotImplementedError):
        forms.fusion_attention_grad(*heads(), heads()[0], 4, "BNSD", **named)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "slot"),
    [
        ("fusion_attention", 0),
        ("fusion_attention_v3", 0),
        ("fusion_attention_grad", 1),
        ("fusion_attention_grad_v3", 2),
        ("fused_infer_attention_score", 0),
    ],
)
def test_fused_attention_is_checked(name, slot, dtype):
    args, named = heads(dtype=dtype), {"atten_mask": TOKEN, "sparse_mode": 2}
    if "infer" in name:
        named |= {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD", "scale": 0.3}
    elif "grad" in name:
        named |= {"scale_value": 0.3, "attention_in": npu.attended(*args), "seed": torch.ones(1)}
        args += [args[0].flip(0), 4, "BNSD"]
    else:
        args, named = [*args, 4, "BNSD"], named | {"scale": 0.3}
    with npu.fused_attention() as library:
        operator = getattr(library, f"npu_{name}")
        healthy = checked(lambda: operator(*args, **named))
        faulty = checked(lambda: operator(*args, **named), None, operator, gain(slot, 1.1))
    assert healthy.verdict == "agree" and "not been tried on a device" in healthy.notes[0]
    assert [(x.op_type, x.cause) for x in faulty.culprits] == [(f"npu.npu_{name}", "scale")]


def test_attention_with_dropout_is_unchecked_and_the_verdict_says_so():
    args, weight = heads(), torch.randn(8, 8)
    with npu.fused_attention() as library:
        result = checked(
            lambda: library.npu_fusion_attention(*args, 4, "BNSD", keep_prob=0.9)[0] @ weight
        )
    assert result.verdict == "inconclusive"
    assert "npu.npu_fusion_attention could not be checked" in result.summary
    (group,) = result.to_check
    assert len(group.ops) == result.certainty.unchecked and "references=" in group.remedy.advice


@pytest.mark.parametrize("indices", [torch.int8, torch.int32], ids=str)
@pytest.mark.parametrize(
    ("operator", "change"),
    [
        (None, None),
        (aten.native_batch_norm, gain(2)),
        (aten.native_batch_norm_backward, gain(0)),
        (aten.max_pool2d_with_indices_backward, lambda y: y.roll(1, -1)),
    ],
)
def test_batch_norms_variance_and_max_pools_mask_are_no_faults(indices, operator, change):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.BatchNorm2d(8), nn.MaxPool2d(2)), 3 * torch.randn(4, 8, 6, 6)
    result = checked(
        lambda: model(x.requires_grad_()).sin().sum().backward(),
        npu.OlderChip(indices),
        operator,
        change,
    )
    assert [x.op_type for x in result.culprits] == ([str(operator)] if operator else [])
    assert not result.certainty.unchecked


def test_gelus_tanh_form_is_named():
    x = torch.randn(512, requires_grad=True)
    result = checked(lambda: nn.functional.gelu(x).sum().backward(), npu.OlderChip())
    assert [x.cause for x in result.culprits] == ["gelu_form"] * 2
    assert (
        "another form of GELU" in result.summary and "npu_gelu" in result.culprits[0].remedy.advice
    )
    asked = checked(lambda: nn.functional.gelu(x, approximate="tanh"), npu.OlderChip())
    assert asked.verdict == "agree"
    other = checked(lambda: nn.functional.gelu(x), npu.OlderChip(), aten.gelu, lambda y: y * 1.05)
    assert other.culprits[0].cause != "gelu_form"


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,)],
        [(5,), (2, 5, 3)],
        [(2, 4, 5), (5,)],
        [(2, 4, 5), (5, 3)],
        [(2, 1, 4, 5), (3, 5, 2)],
    ],
)
def test_matmuls_gradients_match_autograd(shapes):
    left, right = map(torch.randn, shapes)
    received = torch.randn((left @ right).shape)
    expected = npu.gradients(torch.matmul, (left, right), received)
    same(forms.matmul_backward(received, left, right, [True, True]), list(expected))


@pytest.mark.parametrize("wanted", [[True, True], [False, True]])
def test_matmuls_gradients_are_checked_before_autograd_sums_them(wanted):
    torch.manual_seed(0)
    args = [torch.randn(x).bfloat16() for x in ((2, 3, 8, 4), (2, 1, 8, 16), (3, 16, 4))]
    with npu.matmul_backward():
        healthy = checked(lambda: aten.matmul_backward(*args, wanted))
        faulty = checked(
            lambda: aten.matmul_backward(*args, wanted), None, aten.matmul_backward, gain(1, 1.1)
        )
    assert (healthy.verdict, faulty.verdict) == ("agree", "diverge")


def test_gelus_tanh_form_is_named_in_a_recording(tmp_path):
    def step(model):
        model(torch.linspace(-4, 4, 512).reshape(32, 16))

    model = nn.Sequential(nn.GELU())
    with npu.OlderChip():
        folder = recorded(model, tmp_path / "npu", step)
    result = opdiff.compare(folder, recorded(model, tmp_path / "cpu", step))
    assert [x.cause for x in result.culprits] == ["gelu_form"]
