import numpy as np
import pytest

from opdiff.core.errors import OpdiffError
from opdiff.pairing.calls import planning
from tests.summaries.dumps import blamed, compared, network, one_call

FIRST = "Module.{}layers.1.{}.Linear.forward.0"


def louder(y):
    return y * 1.01


@pytest.mark.parametrize(
    ("written", "announced"),
    [
        ({"prefix": "module._orig_mod."}, "Wrappers"),
        ({"prefix": "language_model.decoder."}, '"language_model.decoder."'),
        ({"first": "dense"}, "dense = fc1"),
        ({"extra": 1}, "only the actual run made: 1,"),
    ],
)
def test_a_model_written_otherwise_agrees_and_still_shows_its_fault(tmp_path, written, announced):
    healthy = compared(tmp_path / "1", network(noise=1, **written), network())
    assert healthy.verdict == "agree" and any(announced in note for note in healthy.notes)
    faulty = compared(tmp_path / "2", network(noise=1, inside=louder, **written), network())
    name = FIRST.format(written.get("prefix", ""), written.get("first", "fc1"))
    assert blamed(faulty) == [(name, "statistics")]


@pytest.mark.parametrize("extra", [1, 5, 70])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_extra_calls_shift_nothing_where_there_are_no_modules(tmp_path, extra, is_swapped):
    sides = [network(blocks=60, extra=extra, noise=1), network(blocks=60)]
    for dump in sides:
        dump.data = {name: x for name, x in dump.data.items() if name.startswith("Tensor")}
        dump.parents = {}
    result = compared(tmp_path, *sides[:: -1 if is_swapped else 1], min_coverage=0)
    assert result.verdict == "agree"


def test_a_fault_between_two_children_is_put_in_their_parent(tmp_path):
    result = compared(tmp_path, network(between=np.sin), network())
    (op,) = (x for x in result.ops if x.state == "culprit")
    assert (op.type, op.parent) == ("Functional", "Module.layers.1.Block.forward.0")


def test_a_dump_that_ends_early_does_not_agree(tmp_path):
    result = compared(tmp_path, network(blocks=9), network(blocks=10))
    assert result.verdict == "inconclusive" and "layers.9" in result.summary


@pytest.mark.parametrize(
    "text",
    [
        "blocks: layers\nfront: fc1\n",
        "\ufeff\r\n# 映射\r\nblocks: layers\r\n\r\nfront: fc1\r\n",
        "TopLayer:\n  blocks: layers\nBlock:\n  front: fc1\n",
        "".join(
            f"Module.blocks.{n}.{a}.forward.0.output.0: Module.layers.{n}.{b}.forward.0.output.0\n"
            for n in range(3)
            for a, b in [("front.Linear", "fc1.Linear"), ("fc2.Linear",) * 2, ("Block",) * 2]
        ),
        None,
    ],
)
def test_what_the_user_says_of_names_needs_no_guess(tmp_path, text):
    dump = network(first="front")
    dump.data = {name.replace("layers", "blocks"): x for name, x in dump.data.items()}
    dump.parents = {
        name.replace("layers", "blocks"): parent and parent.replace("layers", "blocks")
        for name, parent in dump.parents.items()
    }
    (path := tmp_path / "map.yaml").write_bytes((text or "").encode())
    told = {"name_map": path} if text else {"rename": ["blocks=layers", "front=fc1"]}
    result = compared(tmp_path, dump, network(), **told)
    assert (result.verdict, result.coverage.share, result.notes) == ("agree", 1, ())


@pytest.mark.parametrize("text", ["", "- a\n", "a:\n", "a: [b\n"])
def test_a_bad_mapping_file_is_named(tmp_path, text):
    (path := tmp_path / "map.yaml").write_text(text)
    with pytest.raises(OpdiffError, match=r"map\.yaml"):
        compared(tmp_path, network(), network(), name_map=path)


@pytest.mark.parametrize(
    ("ours", "theirs", "differs"),
    [
        (1e-5, 1e-6, True),
        (0, 1, True),
        ("tanh", "none", True),
        (True, False, True),
        ("torch.bfloat16", "torch.float32", True),
        (-1, 1, False),
        (0.35355339, 0.3535533905932738, False),
        ("npu:0", "cuda:0", False),
        (-3.39e38, -1e4, False),
    ],
)
def test_arguments_differ_only_in_what_they_mean(tmp_path, ours, theirs, differs):
    result = compared(tmp_path, one_call(ours), one_call(theirs))
    assert [x.cause for x in result.culprits] == ["argument"] * differs
    assert not differs or f"is {ours}, but {theirs}" in result.culprits[0].evidence


@pytest.mark.parametrize(
    "fault", [{}, {"inside": louder}, {"between": np.sin}, {"inside": lambda y: y * np.nan}]
)
def test_leaving_quiet_calls_out_changes_no_answer(tmp_path, monkeypatch, fault):
    sides = network(blocks=40, noise=1, **fault), network(blocks=40)
    whole = compared(tmp_path / "1", *sides)
    monkeypatch.setattr(planning, "LISTED", 0)
    short = compared(tmp_path / "2", *sides)
    assert (short.verdict, blamed(short)) == (whole.verdict, blamed(whole))
    assert len(short.ops) < len(whole.ops) and "do not list them" in short.notes[-1]


def test_new_memory_hides_no_later_fault_in_a_long_dump(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "LISTED", 0)
    sides = network(blocks=9, inside=louder), network(blocks=9)
    for dump, junk in zip(sides, (7, 3), strict=True):
        dump.data = one_call(api="Torch.empty", result=np.full(99, junk, "f4")).data | dump.data
    assert blamed(compared(tmp_path, *sides)) == [
        ("Module.layers.7.fc1.Linear.forward.0", "statistics")
    ]


@pytest.mark.parametrize("is_swapped", [False, True])
def test_recomputed_calls_are_left_out(tmp_path, is_swapped):
    sides = network(), network()
    for dump, recomputes in zip(sides, (True, False), strict=True):
        for name, call in reversed(list(dump.data.items())):
            if name.startswith("Module"):
                if recomputes and "layers.2" not in name:
                    dump.data[f"{name[:-1]}1"] = call
                gradients = {"input": call["output"], "output": call["input_args"]}
                dump.data[name.replace("forward", "backward")] = gradients
    result = compared(tmp_path, *sides[:: -1 if is_swapped else 1])
    assert (result.verdict, result.coverage.share) == ("agree", 1)
    assert "(6 in all)" in result.notes[0]
