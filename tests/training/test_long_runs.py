"""Watching a whole run, comparing two, and replaying one step."""

import copy
import pickle

import pytest

import opdiff
from opdiff import OpdiffError, compare_series, record, replay_step
from opdiff.formats.run_log import NAME, read_steps
from tests.pytorch.models import Net, nn, step, torch
from tests.training.loops import batch, found, mlp, one_step

STEPS, START = 24, 12


def train(out, fault=None, is_mixed=True, model=None, **options):
    model = model or mlp()
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    with record(model, out, statistics=True, **options):
        for number in range(STEPS):
            if fault and number == START:
                fault(model, optimiser)
            one_step(model, optimiser, number, is_mixed)
    return model


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("gpu"), is_mixed=False, full=[START])
    return folder


def against(reference, folder, **options):
    return compare_series(folder / "npu", reference, folder / "out", jobs=1, **options)


def gain(model, _):
    model[2].register_forward_hook(lambda _, x, y: 1.05 * y)


def nan(model, _):
    model[2].register_forward_hook(lambda _, x, y: y.sqrt())


def steeper(model, _):
    model[1].register_forward_pre_hook(lambda _, x: x[0].detach() + 1.2 * (x[0] - x[0].detach()))


def wrong_weight_gradient(model, _):
    model[0].weight.register_hook(lambda gradient: 1.1 * gradient)


def overwritten(model, _):
    model[1].weight.data.mul_(1.03)


def faster(_, optimiser):
    optimiser.param_groups[0]["lr"] *= 2


def shrinking(model, optimiser):
    optimiser.register_step_post_hook(lambda *_: model[3].weight.data.mul_(0.999))


def epsilon(model, _):
    model[1].eps = 0.1


def test_a_healthy_run_agrees_and_computes_the_same_as_unwatched(reference, tmp_path):
    watched, plain = train(tmp_path / "npu", full=[START, "nan"]), mlp()
    optimiser = torch.optim.AdamW(plain.parameters(), 3e-3)
    for number in range(STEPS):
        one_step(plain, optimiser, number, is_mixed=True)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    series = against(reference, tmp_path)
    assert series.verdict == "agree" and len(series.cells) == STEPS
    assert [cell.step for cell in series.cells if cell.folder] == [START]
    loss = (mlp()(batch()) - batch().roll(1, 1)).square().mean().item()
    assert series.cells[0].reference_loss == pytest.approx(loss)
    assert opdiff.load_report(tmp_path / "out") == series


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        (gain, ("model.2", "statistics")),
        (nan, ("model.2", "nan")),
        (steeper, ("model.1", "statistics")),
        (wrong_weight_gradient, ("model.0", "unknown")),
        (overwritten, ("model.1.weight", "statistics")),
        (faster, ("model", "setting")),
        (shrinking, ("model.3.weight", "update")),
    ],
)
def test_a_fault_is_put_at_its_step_and_in_its_module(reference, tmp_path, fault, culprit):
    train(tmp_path / "npu", fault)
    series = against(reference, tmp_path)
    assert (series.first.step, found(series)) == (START, [culprit])
    assert (series.onset.step, series.onset.is_sudden) == (START, True)
    assert against(reference, tmp_path, steps=range(START)).verdict == "agree"


def test_what_is_wrong_from_the_start_is_no_drift(reference, tmp_path):
    def first_of(change):
        change(model := mlp(), None)
        train(tmp_path / "npu", model=model)
        series = against(reference, tmp_path)
        return series.first.step, *found(series)

    def gelu(model, _):
        model[2].forward = nn.functional.gelu

    assert first_of(gelu) == (0, ("model.2", "statistics"))
    assert first_of(lambda x, _: x[0].requires_grad_(False)) == (0, ("model.0", "setting"))
    assert first_of(epsilon) == (0, ("model.1", "setting"))
    assert first_of(lambda x, _: x[3].weight.data.mul_(1.1)) == (0, ("model.3.weight", "constant"))


def test_rows_in_another_order_and_products_in_tf32_are_no_fault(tmp_path):
    for name in ("npu", "gpu"):
        model = Net()
        if name == "npu":
            model.a.experts.is_reversed = True
            model.a.qkv.register_forward_hook(lambda _, x, y: y.half().float())
        optimiser = torch.optim.SGD(model.parameters(), 1e-3)
        with record(model, tmp_path / name, statistics=True):
            for number in range(8):
                step(model, number), optimiser.step(), optimiser.zero_grad()
    assert against(tmp_path / "gpu", tmp_path).verdict == "agree"


def test_a_step_saved_on_both_sides_gives_the_operator_and_its_cause(reference, tmp_path):
    train(tmp_path / "npu", gain, full=START)
    assert found(against(reference, tmp_path)) == [("model.2.forward.0", "scale")]


@pytest.mark.parametrize(("fault", "culprits"), [(None, []), (gain, ["model.2.forward.0"])])
def test_a_step_is_replayed_from_the_devices_weights_and_state(tmp_path, fault, culprits):
    train(tmp_path, fault, full=[20])
    optimiser = torch.optim.AdamW((model := mlp()).parameters(), lr=1)  # as before its schedule
    result = replay_step(tmp_path / "step20", model, lambda x: one_step(x, optimiser, 20), jobs=1)
    assert [each.op for each in result.culprits] == culprits
    assert result.verdict == ("diverge" if fault else "agree")
    torch.testing.assert_close(model.state_dict(), mlp().state_dict(), rtol=0, atol=0)
    assert not optimiser.state and optimiser.param_groups[0]["lr"] == 1
    with pytest.raises(OpdiffError, match="has no weight"):
        replay_step(tmp_path / "step20", nn.Linear(2, 2), print)


def test_the_first_nan_is_saved_with_the_weights_from_before_it(tmp_path, cli):
    train(tmp_path / "npu", nan, full="nan")
    assert [x.name for x in (tmp_path / "npu").glob("step*")] == [f"step{START}"]
    result = opdiff.compare(tmp_path / f"npu/step{START}", jobs=1)
    assert found(result)[0] == ("model.2.forward.0", "nan")
    done = cli("compare", "-m", tmp_path / "npu", "-out", tmp_path / "out")
    assert done.code == 1 and f"step {START}, on rank 0, at model.2" in done.out


def test_the_device_is_waited_for_once_a_step(tmp_path):
    model, copies = mlp(), []
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.MonkeyPatch.context() as patch, torch.profiler.profile() as profile:
        patch.setattr(torch.Tensor, "cpu", lambda x: copies.append(x) or x)
        with record(model, tmp_path, statistics=True):
            for number in range(5):
                one_step(model, optimiser, number)
    assert len(copies) == 5 + 1  # the last update is fetched as the block ends
    assert "aten::_local_scalar_dense" not in {each.name for each in profile.events()}


def test_a_loss_scale_and_the_steps_that_it_skips_are_no_fault(tmp_path):
    for name, scale in (("npu", 2.0**24), ("gpu", 2.0**8)):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", scale)
        optimiser = torch.optim.SGD(model.parameters(), 1e-3)
        with record(model, tmp_path / name, statistics=True, full="nan"):
            for number in range(16):
                with torch.autocast("cpu", torch.float16):
                    scaler.scale(model(batch(number)).float().square().mean()).backward()
                scaler.step(optimiser), scaler.update(), optimiser.zero_grad()
    steps = list(read_steps(tmp_path / "npu/rank0" / NAME))
    assert len(steps) == 16 and steps[0].is_skipped and not steps[-1].is_skipped
    assert against(tmp_path / "gpu", tmp_path).verdict == "agree"
    assert not list(tmp_path.glob("npu/step*"))


def test_checkpointing_micro_batches_evaluation_and_copies_change_nothing(tmp_path):
    for name, model in (("npu", Net(reentrant=True)), ("gpu", Net())):
        optimiser = torch.optim.Adam(model.parameters())
        with record(model, tmp_path / name, statistics=True):
            for number in range(3):
                step(model, number), step(model, 10 + number)
                optimiser.step(), optimiser.zero_grad()
                if name == "npu":
                    pickle.loads(pickle.dumps(copy.deepcopy(model)))(torch.ones(1, 4, dtype=int))
                    with torch.no_grad():
                        model(torch.zeros(1, 4, dtype=int))
    series = against(tmp_path / "gpu", tmp_path)
    assert series.verdict == "agree" and [cell.error for cell in series.cells] == [0, 0, 0]


def test_a_tied_weight_and_a_shared_input_under_autocast_are_no_fault(tmp_path):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))
            self.c.weight = self.a.weight

        def forward(self, x):
            return self.c(self.a(x.requires_grad_()) + self.b(x))

    for name in ("npu", "gpu"):
        torch.manual_seed(0)
        train(tmp_path / name, model=Twice(), is_mixed=name == "npu")
    assert against(tmp_path / "gpu", tmp_path).verdict == "agree"


def test_a_layer_that_only_the_device_calls_in_parts_is_no_fault(reference, tmp_path):
    def in_parts(x):
        return torch.cat([model[3](part) for part in model[2](model[1](model[0](x))).chunk(2)])

    (model := mlp()).forward = in_parts
    train(tmp_path / "npu", model=model)
    assert against(reference, tmp_path).verdict == "agree"


def test_a_size_is_worded_against_the_references(reference, tmp_path):
    train(tmp_path / "npu", lambda x, _: x[2].register_forward_hook(lambda _, x, y: 2 * y), False)
    assert "to +100.00%" in against(reference, tmp_path).culprits[0].evidence


def test_modules_within_vmap_are_passed_over(reference, tmp_path):
    model = mlp()
    model.forward = torch.func.vmap(model.forward)
    train(tmp_path / "npu", model=model)
    assert "only 1 of 5 modules" in against(reference, tmp_path).summary


def test_a_compiled_model_stays_compiled_while_it_is_watched(reference, tmp_path):
    from tests.training.test_compiled import replacing_silu

    torch.compiler.reset()  # past its limit of recompilations, PyTorch runs the code uncompiled
    for other, verdict in ((nn.functional.silu, "inconclusive"), (torch.tanh, "diverge")):
        model = torch.compile(mlp(), backend=replacing_silu(other))
        train(tmp_path / "npu", model=model, full=[START])
        assert (series := against(reference, tmp_path)).verdict == verdict
    assert found(series)[:2] == [("model", "statistics"), ("model.2.forward.0", "compiled")]


def test_ranks_that_stop_sharing_a_gradient_diverge(tmp_path, monkeypatch):
    def unreduced(model, _):
        model[3].bias.register_hook(lambda gradient: 1.03 * gradient)

    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        train(tmp_path / "gpu", is_mixed=False)
        train(tmp_path / "npu", unreduced if rank == "2" else None)
    series = against(tmp_path / "gpu", tmp_path)
    assert (series.first.step, series.first.rank) == (START, 2)
    assert found(series) == [("model.3.bias", "no_reduction")]
    assert against(tmp_path / "gpu", tmp_path, ranks=[0, 1]).verdict == "agree"


def test_modules_and_steps_are_chosen(tmp_path):
    train(tmp_path, modules="3", steps=range(100, 200, 10), first_step=100)
    steps = list(read_steps(tmp_path / "rank0" / NAME))
    assert [each.number for each in steps] == [100, 110, 120]
    assert {x.name for x in steps[0].quantities} == {
        "model",
        "model.3",
        "model.3.weight",
        "model.3.bias",
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"modules": ["mlp"]}, "No module"),
        ({"full": [-1]}, "full must"),
        ({"steps": 5}, "steps must"),
        ({"steps": [99]}, "No statistics"),
    ],
)
def test_bad_options_are_named(tmp_path, options, words):
    with pytest.raises(OpdiffError, match=words):
        train(tmp_path, **options)


def test_a_log_may_be_unfinished_or_saved_by_windows_but_not_damaged(reference, tmp_path):
    text, path = (reference / "rank0" / NAME).read_bytes(), tmp_path / "npu/rank0" / NAME
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"))
    assert against(reference, tmp_path).verdict == "agree"
    path.write_bytes(text[:-50])
    assert f"from step {STEPS - 1}" in against(reference, tmp_path).summary
    path.write_bytes(text.replace(b'"step":3,', b'"step":3'))
    with pytest.raises(OpdiffError, match="damaged at line 5"):
        against(reference, tmp_path)
    with pytest.raises(OpdiffError, match="does not"):
        against(reference / f"step{START}", tmp_path)


def test_whole_steps_give_the_onset_and_inherit_their_weights(tmp_path):
    for name, is_mixed in (("npu", True), ("gpu", False)):
        optimiser = torch.optim.AdamW((model := mlp()).parameters(), 3e-3)
        for number in range(5):
            if number == 3 and is_mixed:
                model[0].weight.data.mul_(1 + batch().sign() / 10)
            with record(model, tmp_path / name / f"step{number}"):
                one_step(model, optimiser, number, is_mixed)
    series = against(tmp_path / "gpu", tmp_path)
    assert series.verdict == "inconclusive" and not series.culprits
    assert (series.onset.step, series.onset.is_sudden, series.onset.op) == (
        3,
        True,
        "model.0.weight",
    )


def test_the_walk_through_finds_its_step_and_module(cli, tmp_path, monkeypatch):
    from tests.test_docs import ROOT, blocks

    monkeypatch.chdir(tmp_path)
    page, made = ROOT / "docs/guides/training.md", {}
    exec("".join(blocks(page, "python")), made)
    assert found(made["result"]) == [("model.2.forward.0", "scale")]
    command, answer = blocks(page, "console")[0].splitlines()
    assert answer in " ".join(cli(*command.split()[2:]).out.split())
