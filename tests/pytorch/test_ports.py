"""Two ports of one model, paired by their values."""

import copy
import re

import pytest

import opdiff

torch = pytest.importorskip("torch")

from tests.pytorch.ports import (  # noqa: E402
    Engine,
    Gpt,
    on_ranks,
    packed,
    padded,
    prompts,
    recorded,
)


@pytest.fixture(scope="module")
def gpt():
    return Gpt()


@pytest.fixture(scope="module")
def reference(gpt, tmp_path_factory):
    return recorded(gpt, tmp_path_factory.mktemp("reference") / "step0" / "rank0", padded)


def after(module, change):
    module.register_forward_hook(lambda _, args, result: change(result))


def blamed(result):
    return list(dict.fromkeys(x.op.partition(".forward")[0] for x in result.culprits))


@pytest.mark.parametrize(("dtype", "decoded"), [(torch.float32, 2), (torch.bfloat16, 0)])
def test_a_healthy_port_agrees_either_way_round(tmp_path, gpt, reference, dtype, decoded):
    run = recorded(Engine(gpt).to(dtype), tmp_path, packed, decoded=decoded)
    for result in (opdiff.compare(run, reference), opdiff.compare(reference, run)):
        assert (result.verdict, result.coverage.share) == ("agree", 1), result.summary


FAULTS = {
    "core": lambda unit: setattr(unit.core, "mixes", True),
    "post": lambda unit: setattr(unit.post, "eps", 0.5),
    "fc2.forward.0.input0": lambda unit: setattr(unit, "gelu", torch.relu),
    "mix.weight": lambda unit: unit.mix.weight.data[8:16].mul_(1.2),
    "fc1": lambda unit: after(unit.fc1, lambda y: y.roll(1, 0)),
    "proj": lambda unit: after(unit.proj, torch.zeros_like),
    "fc2": lambda unit: after(unit.fc2, lambda y: y * torch.nan),
    "mix": lambda unit: after(unit.mix, lambda y: y * 1.01),
}


@pytest.mark.parametrize(
    ("place", "layer"), [*((x, 0) for x in FAULTS), ("core", 2), ("fc2", 2), ("mix.weight", 1)]
)
def test_a_fault_is_put_in_its_module(tmp_path, gpt, reference, place, layer):
    engine = Engine(gpt)
    FAULTS[place](engine.units[layer])
    first = opdiff.compare(recorded(engine, tmp_path, packed), reference).culprits[0]
    assert first.op.startswith(f"model.units.{layer}.{place}"), first
    if place in ("mix.weight", "post", "mix"):
        assert re.search(rf"compared with model\.\w+\.{layer}\..* of the reference", first.evidence)


def test_attention_is_replayed_from_a_projection_that_is_fused_by_head(tmp_path, gpt, reference):
    engine = Engine(gpt).bfloat16()
    after(engine.units[1].core, lambda y: y + 0.04 * y.roll(1, 1))
    assert blamed(opdiff.compare(recorded(engine, tmp_path, packed), reference)) == [
        "model.units.1.core"
    ]


@pytest.mark.parametrize(
    "change", [lambda y: y.roll(1, 0), lambda y: y.roll(8, 1), lambda y: -y, lambda y: y[:, :16]]
)
def test_results_are_never_matched_away(tmp_path, gpt, reference, change):
    after(engine := Engine(gpt), change)
    assert opdiff.compare(recorded(engine, tmp_path, packed), reference).verdict != "agree"


@pytest.mark.parametrize(
    ("ends", "verdict"), [([8, 22, 28], "agree"), ([7, 21, 27], "inconclusive")]
)
def test_an_engine_may_give_only_the_last_tokens_logits(tmp_path, gpt, reference, ends, verdict):
    (engine := Engine(gpt)).chosen = ends
    assert opdiff.compare(recorded(engine, tmp_path, packed), reference).verdict == verdict


def test_tokens_that_only_one_side_has_are_not_taken_for_padding(tmp_path, gpt, reference):
    run = recorded(Engine(gpt), tmp_path, packed, texts=prompts()[:2])
    for result in (opdiff.compare(run, reference), opdiff.compare(reference, run)):
        assert result.verdict == "inconclusive", result.summary


def test_a_wrong_token_is_blamed_where_it_comes_in(tmp_path, gpt, reference):
    texts = prompts()
    texts[1][5] = texts[1][5] % 20 + 1
    result = opdiff.compare(recorded(Engine(gpt), tmp_path, packed, texts=texts), reference)
    assert blamed(result)[0] in ("model", "model.tokens")


def test_a_module_that_is_wrong_for_each_token_is_one_culprit(tmp_path, gpt, reference):
    FAULTS["fc2.forward.0.input0"]((engine := Engine(gpt)).units[1])
    (culprit,) = opdiff.compare(recorded(engine, tmp_path, packed, decoded=2), reference).culprits
    assert culprit.op == "model.units.1.fc2.forward.0.input0"
    assert "model.units.1.fc2.forward.2.input0" in culprit.evidence


def test_an_input_that_only_one_side_received_is_named(tmp_path, gpt):
    ids = torch.nn.utils.rnn.pad_sequence(prompts(), True, padding_side="left")
    run = recorded(gpt, tmp_path / "a", lambda model: model(ids))
    result = opdiff.compare(run, recorded(gpt, tmp_path / "g", padded, side="left"))
    assert "Only the reference gave attention_mask" in result.culprits[0].evidence


def test_with_the_model_a_second_fault_shows_too(tmp_path, gpt):
    healthy = opdiff.compare(recorded(Engine(gpt), tmp_path / "1", packed), model=gpt, step=padded)
    assert healthy.verdict == "agree" and healthy.certainty.checked["model"] > 20
    engine = Engine(gpt)
    engine.units[1].core.mixes, engine.units[2].post.eps = True, 0.05
    result = opdiff.compare(recorded(engine, tmp_path / "2", packed), model=gpt, step=padded)
    assert sorted(blamed(result)) == ["model.units.1.core", "model.units.2.post"]


@pytest.mark.parametrize("gain", [1, 1.05])
def test_the_gradients_of_a_port_are_compared_too(tmp_path, gpt, gain):
    def training(step):
        return lambda model: step(model).square().mean().backward()

    engine, model = Engine(gpt), copy.deepcopy(gpt)
    after(engine.units[1].fc1, lambda y: y.detach() + gain * (y - y.detach()))
    sides = recorded(engine, tmp_path / "a", training(packed)), tmp_path / "g"
    recorded(model, sides[1], training(padded))
    result = opdiff.compare(*sides)
    assert result.verdict == ("agree" if gain == 1 else "diverge"), result.summary
    assert all(x.op.startswith("model.units.1.fc1.") for x in result.culprits)


def test_tensor_parallel_ranks_agree_with_one_device(tmp_path, gpt, reference):
    result = opdiff.compare(on_ranks(gpt, tmp_path), reference)
    assert (result.verdict, result.coverage.share) == ("agree", 1), result.summary


def test_with_ranks_the_model_gives_the_reference(tmp_path, gpt):
    assert opdiff.compare(on_ranks(gpt, tmp_path), model=gpt, step=padded).verdict == "agree"


def test_ranks_may_share_a_bias_out_and_add_up_inside_a_layer(tmp_path, gpt, reference):
    def plant(engine, rank):
        for unit, block in zip(engine.units, gpt.h, strict=True):
            unit.proj.bias = torch.nn.Parameter(block.o.bias / 2)
            after(unit.fc2, unit.reduce)
            unit.reduce = lambda x: x

    result = opdiff.compare(on_ranks(gpt, tmp_path, plant=plant), reference)
    assert result.verdict == "agree", result.summary
    layers = [x for x in result.ops if x.type == "Dense"]
    assert {x.basis for x in layers} == {"operator"}


@pytest.mark.parametrize("is_added", [False, True])
def test_only_one_rank_may_add_a_bias_that_all_hold(tmp_path, gpt, reference, is_added):
    def plant(engine, rank):
        fc2 = engine.units[2].fc2
        fc2.bias = torch.nn.Parameter(gpt.h[2].down.bias.detach())
        if rank and not is_added:
            fc2.forward = lambda x: x @ fc2.weight.T

    result = opdiff.compare(on_ranks(gpt, tmp_path, plant=plant), reference)
    assert blamed(result) == ["rank1/model.units.2.fc2"] * is_added
    assert {x.basis for x in result.ops if x.type == "Dense"} == {"operator"}


def test_ranks_agree_with_another_number_of_ranks(tmp_path, gpt):
    result = opdiff.compare(on_ranks(gpt, tmp_path / "a", 4), on_ranks(gpt, tmp_path / "g", 2))
    assert result.verdict == "agree", result.summary


@pytest.mark.parametrize("place", ["core", "mix.weight", "proj"])
def test_a_fault_is_put_on_its_rank(tmp_path, gpt, reference, place):
    on_ranks(gpt, tmp_path, plant=lambda engine, rank: rank and FAULTS[place](engine.units[1]))
    result = opdiff.compare(tmp_path, reference)
    assert blamed(result) == [f"rank1/model.units.1.{place}"]


def test_a_missing_reduction_is_named_in_a_tree_of_steps(tmp_path, gpt, reference):
    def plant(engine, rank):
        engine.units[1].reduce_attention = lambda x: x

    on_ranks(gpt, tmp_path / "a" / "step0", plant=plant)
    series = opdiff.compare_series(tmp_path / "a", reference.parents[1], tmp_path / "out")
    first = series.culprits[0]
    assert (first.op, first.cause) == ("rank0/model.units.1.proj.forward.0", "no_reduction")


def test_a_missing_reduction_shows_though_it_is_slight_beside_the_residual(tmp_path):
    def plant(engine, rank):
        engine.bfloat16().units[2].reduce_attention = lambda x: x

    gpt = Gpt()
    for weight in gpt.h[2].o.parameters():
        weight.data /= 10
    run, reference = on_ranks(gpt, tmp_path / "a", plant=plant), tmp_path / "g"
    (culprit,) = opdiff.compare(run, recorded(gpt, reference, padded)).culprits
    assert (culprit.op, culprit.cause) == ("rank0/model.units.2.proj.forward.0", "no_reduction")


def test_a_module_whose_tensors_could_not_be_followed_still_passes_a_fault_on(
    tmp_path, gpt, reference
):
    """As with DTensor, whose conversions the recording does not see."""

    def plant(engine, rank):
        unit = engine.units[1]
        unit.fc2.register_forward_pre_hook(lambda _, x: torch.from_numpy(x[0].detach().numpy()))
        unit.gelu = torch.nn.GELU()
        after(unit.gelu, lambda y: y * (1 + rank / 10))

    result = opdiff.compare(on_ranks(gpt, tmp_path, plant=plant), reference)
    assert blamed(result) == ["rank1/model.units.1.gelu"]


@pytest.mark.parametrize("is_faulty", [False, True])
def test_pipeline_stages_are_joined(tmp_path, gpt, reference, is_faulty):
    first, second = Engine(gpt, layers=slice(1)), Engine(gpt, layers=slice(1, None))
    second.units[0].core.mixes = is_faulty
    with opdiff.record(first, tmp_path / "a" / "rank0"):
        sent = tuple(x.detach() for x in packed(first))
    recorded(second, tmp_path / "a" / "rank1", packed, given=sent)
    series = opdiff.compare_series(tmp_path / "a", reference.parents[1], tmp_path / "out")
    assert series.verdict == ("diverge" if is_faulty else "agree"), series.summary
    assert not is_faulty or (series.first.rank, series.first.op) == (
        1,
        "rank1/model.units.0.core.forward.0",
    )
