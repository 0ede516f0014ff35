"""The names and signatures that users' programs rely on."""

import importlib
import inspect
import subprocess
import sys
from functools import reduce

import pytest

import opdiff
from opdiff.core.options import Keywords
from opdiff.emulation.emulator import EmulatedRun, Emulator
from opdiff.frameworks.onnx_model import OnnxModel

# What the manual of 0.1.0 shows. Add to these; never take away.
RELEASED_NAMES = """
    OpdiffError capture check_dump_config compare compare_op compare_series convert dump_config
    emulate extract file_compare inspect load load_report overflow record testing.assert_agrees
    Comparison.tensor Comparison.to_frame
"""
RELEASED_KEYWORDS = {
    "compare": """
        graph out quant_rules reference_graph model plugins precision tolerance min_coverage jobs
        scheduler select id_range max_elements merge_slices metrics metric_options columns
        overflow_column advisor junit progress
    """,
    "capture": "inputs",
    "emulate": "inputs shapes precision overflow fusion dump layers faults int8 seed",
    "load": "stored",
}
RELEASED_KEYWORDS["testing.assert_agrees"] = RELEASED_KEYWORDS["compare"]
VERBS = [name for name in opdiff.__all__ if name.islower()] + ["testing.assert_agrees"]


def found(name):
    return reduce(getattr, name.split("."), opdiff)


@pytest.mark.parametrize("name", RELEASED_NAMES.split())
def test_a_released_name_is_still_there(name):
    assert callable(found(name))


@pytest.mark.parametrize(("verb", "keywords"), RELEASED_KEYWORDS.items())
def test_a_released_keyword_is_still_taken(verb, keywords):
    taken = set(inspect.signature(found(verb)).parameters)
    if "options" in taken:
        taken |= set(Keywords.__annotations__)
    assert set(keywords.split()) <= taken


def test_the_emulator_is_where_the_manual_imports_it_from():
    methods = (Emulator.draw, Emulator.write_dumps, Emulator.write_reference, Emulator.write_graph)
    assert all(map(callable, (*methods, OnnxModel.load)))
    assert "seed" in inspect.signature(Emulator.draw).parameters
    assert {"emulator", "planted"} <= set(EmulatedRun._fields)


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_is_typed_and_has_no_catch_all(verb):
    signature = inspect.signature(found(verb))
    assert found(verb).__doc__ and signature.return_annotation is not signature.empty
    for each in signature.parameters.values():
        assert each.annotation is not each.empty and each.kind is not each.VAR_POSITIONAL
        assert str(each.annotation) not in ("Any", "typing.Any")
        if each.kind is each.VAR_KEYWORD:
            assert each.annotation == "Unpack[Keywords]"


def test_the_keywords_are_the_options_with_the_same_types():
    def types(kind):
        return {name: hint.__forward_arg__ for name, hint in kind.__annotations__.items()}

    options = types(opdiff.Options)
    del options["graph"]
    assert types(Keywords) == options


def test_a_misspelt_keyword_is_refused_with_the_right_one():
    with pytest.raises(TypeError, match="Nearest names: tolerance"):
        opdiff.compare("npu", "reference", tolerence=0.1)


def test_type_checkers_see_every_name_that_is_imported_on_first_use():
    source = inspect.getsource(opdiff)
    for name, home in opdiff._HOMES.items():
        assert f"from opdiff.{home} import {name} as {name}\n" in source
        assert hasattr(importlib.import_module(f"opdiff.{home}"), name)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("opdiff.cli.main", {"numpy"}),
        ("opdiff.api.compare", {"onnx", "onnxruntime", "numba", "polars", "rich", "h5py"}),
    ],
)
def test_starting_imports_no_library_that_the_job_may_not_need(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert unwanted.isdisjoint(loaded)
