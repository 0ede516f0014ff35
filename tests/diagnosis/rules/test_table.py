"""The table of rules, as the manual and the rest of the code see it."""

import re

from opdiff.diagnosis.rules import RULES
from opdiff.diagnosis.standing import Standing
from tests.support import ROOT

MANUAL = (ROOT / "docs" / "reference" / "diagnosis.md").read_text()


def rows_under(title, column):
    table = MANUAL.partition(f"| `{title}` | {column} |")[2]
    return re.findall(r"^\| `(\w+)` \| (\w+)", table.partition("\n\n")[0], re.MULTILINE)


def test_the_manual_lists_the_rules_in_the_order_of_the_code():
    listed = rows_under("rule", "Ruling")
    assert [name for name, _ in listed] == [rule.__name__ for rule in RULES]
    for (_, ruling), rule in zip(listed, RULES, strict=True):
        assert rule.__doc__.partition(":")[0].replace("Excused", "Sound") == ruling


def test_the_manual_lists_every_standing():
    flags = [name.lower() for name, flag in Standing.__members__.items() if flag]
    assert [name for name, _ in rows_under("standing", "Meaning")] == flags


def test_only_the_rules_make_a_ruling():
    sources = (ROOT / "src").rglob("*.py")
    makers = [x.name for x in sources if re.search(r"(?<!class )\bRuling\(", x.read_text())]
    assert makers == ["rules.py"]
