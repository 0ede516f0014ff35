"""Lists of nodes as users type them."""

import pytest

from opdiff import OpdiffError
from opdiff.formats import keep_dtype

NODES, BY_TYPE = ("fc", "a #1", "b#2", "down"), {"Mul": ["down"]}


def read(folder, text):
    (folder / "k.cfg").write_bytes(text.encode())
    return keep_dtype.read(folder / "k.cfg", BY_TYPE, NODES)


def test_comments_are_skipped_but_a_name_may_hold_the_sign(tmp_path):
    text = "\ufeff# 溢出\r\nfc  # first\r\n\r\na #1\r\nb#2 # why\r\nOpType::Mul\t# all\r\n"
    assert read(tmp_path, text) == list(NODES)


@pytest.mark.parametrize(("line", "hint"), [("OpType::Mull", "Mul"), ("fcc # x", "fc")])
def test_a_line_that_matches_nothing_is_refused(tmp_path, line, hint):
    with pytest.raises(OpdiffError, match=f"k.cfg.* no .*{hint}"):
        read(tmp_path, line)
