"""A port's own code is replayed, so a fault shows beside the error that bfloat16 has gathered."""

import copy

import pytest

import opdiff
from tests.support import extra

torch = pytest.importorskip("torch")
transformers = extra("transformers")

from benchmarks.ports_engine import Engine  # noqa: E402
from tests.pytorch.models import recorded  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*past_key_values:FutureWarning")
IDS = torch.tensor([[5, 9, 2, 30, 17, 4, 11, 8, 21, 3], [0, 0, 0, 7, 1, 25, 6, 13, 19, 12]])


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def padded(model, skips_padding=True):
    """A prefill and one decode."""
    mask, cache = (IDS > 0).long(), None
    positions = (mask.cumsum(1) if skips_padding else torch.ones_like(mask).cumsum(1)) - 1
    for part in (slice(9), slice(9, 10)):
        more = {"attention_mask": mask[:, : part.stop], "position_ids": positions[:, part]}
        cache = model(IDS[:, part], past_key_values=cache, **more).past_key_values


@pytest.fixture(scope="module")
def reference(llama, tmp_path_factory):
    return recorded(llama, tmp_path_factory.mktemp("reference"), padded)


def compared(llama, folder, reference, plant=lambda layers: None, **more):
    engine, is_real = Engine(llama, 0, 1).bfloat16().requires_grad_(False), IDS > 0
    plant(engine.layers)
    given = IDS[is_real], (is_real.cumsum(1) - 1)[is_real], is_real.nonzero()[:, 0]
    return opdiff.compare(recorded(engine, folder, lambda model: model(*given)), reference, **more)


def blamed(result):
    return [
        (x.op.removeprefix("model.layers.").split(".forward")[0], x.span) for x in result.culprits
    ]


def test_nothing_in_a_healthy_engine_is_left_to_the_growth_of_its_error(tmp_path, llama, reference):
    result = compared(llama, tmp_path, reference)
    assert result.verdict == "agree"
    assert {x.basis for x in result.ops if ".layers." in x.name and x.type != "Variable"} == {
        "operator",
        "span",
    }


def test_each_of_several_slight_faults_is_put_in_its_module(tmp_path, llama, reference):
    def plant(layers):
        layers[0].act.function = torch.nn.functional.mish
        layers[1].attention.scale *= 1.1
        layers[2].rotary.base = 3000.0

    result = compared(llama, tmp_path, reference, plant)
    assert sorted(blamed(result)) == [("0.act", ()), ("1.attention", ()), ("2.rotary", ())]
    assert "setting" not in {x.cause for x in result.culprits}  # only the engine is `training`


def test_a_rotation_that_is_wrong_in_every_layer_is_one_culprit(tmp_path, llama, reference):
    def plant(layers):
        for layer in layers:
            layer.rotary.base = 100.0

    ((name, span),) = blamed(compared(llama, tmp_path, reference, plant))
    assert name == "0.rotary" and span == ("model.forward.0.input1",)  # its positions


@pytest.mark.parametrize("gain", [1, 1.3])
def test_positions_that_start_elsewhere_accuse_no_rotation(tmp_path, llama, gain):
    def plant(layers):
        layers[1].attention.scale *= gain

    reference = recorded(llama, tmp_path / "g", lambda model: padded(model, False))
    result = compared(llama, tmp_path / "a", reference, plant)
    assert [name for name, _ in blamed(result)] == ["1.attention"] * (gain > 1)
    assert all("scale" in x.evidence for x in result.culprits)


def test_with_the_model_a_replay_narrows_the_span_too(tmp_path, llama):
    def plant(layers):
        layers[1].rotary.base = 100.0

    result = compared(llama, tmp_path, None, plant, model=llama, step=padded)
    assert blamed(result) == [("1.rotary", ())]


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("gain", [1, 1.3])
def test_the_same_codes_attention_is_replayed_beside_left_padding(llama, tmp_path, kernel, gain):
    model = copy.deepcopy(llama)
    model.set_attn_implementation(kernel)
    reference = recorded(model, tmp_path / "reference", padded)
    attention = model.bfloat16().model.layers[2].self_attn
    attention.__class__ = type(  # a kernel's fault, which no setting shows
        type(attention).__name__, (type(attention),), {"scaling": property(lambda _: gain / 8**0.5)}
    )
    result = opdiff.compare(recorded(model, tmp_path / "actual", padded), reference)
    attended = [x for x in result.ops if ".o_proj." in x.name and x.name.endswith("input0")]
    assert [x.basis for x in attended] == ["operator"] * 6
    wrong = {f"model.model.layers.2.self_attn.o_proj.forward.{n}.input0" for n in (0, 1)}
    assert {x.op for x in result.culprits} == (set() if gain == 1 else wrong)
