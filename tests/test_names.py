"""One class name means one thing in the whole package."""

import ast
from collections import Counter

from tests.support import ROOT


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in (ROOT / "src/opdiff").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ClassDef)
    )
    assert "Comparison" in names
    assert [name for name, count in names.items() if count > 1] == []
