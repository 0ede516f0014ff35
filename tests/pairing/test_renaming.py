import pytest

from opdiff.core.errors import OpdiffError
from tests.pairing.networks import paired, values

Y = values(1)


@pytest.fixture
def prefixed(net, other):
    net.data().op("v2/a", "Abs", ["x"], [Y]).op("v2/b", "Neg", ["v2/a"], [-Y])
    other.data().op("a", "Abs", ["x"], [Y]).op("b", "Neg", ["a"], [-Y])
    return lambda *rules, **more: net.compare(other.npu, rename=rules, **more)


def test_with_a_graph_operators_keep_their_names(prefixed):
    assert paired(prefixed())["v2/a:output:0"] == "no_reference"
    assert paired(prefixed("^v2/="))["v2/a:output:0"] == "a:0"


def test_rules_apply_in_turn_and_take_groups_and_lookaheads(prefixed):
    found = paired(prefixed(r"v(?=2)=w", r"w2/(\w)=\1", graph=False))
    assert [found["a:output:0"], found["b:output:0"]] == ["a:0", "b:0"]


def test_a_rule_that_changes_nothing_is_mentioned(prefixed):
    assert any("changed no name" in note for note in prefixed("zzz=y").notes)
    assert not any("changed no name" in note for note in prefixed("v2/=").notes)


@pytest.mark.parametrize(
    ("rule", "words"),
    [("abc", "not of the form"), ("(=x", "cannot be used"), (r"a=\3", "group"), ("v2.*=y", "both")],
)
def test_a_bad_rule_is_refused(prefixed, rule, words):
    with pytest.raises(OpdiffError, match=words):
        prefixed(rule, graph=False)
