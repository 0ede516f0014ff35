import numpy as np
import pytest

from opdiff.tools.overflow import overflow
from tests.formats.samples import TIME, dump, new_record, old_record, raw
from tests.support import needs_shared, vendor


def record(folder, payload, tail=f"7.1.{TIME}"):
    tensor = raw("int8", (len(payload),), payload)
    return dump(folder / f"Opdebug.Node_OpDebug.{tail}", outputs=[tensor])


def operator(folder, tail=f"7.1.{TIME + 1}", name="add"):
    # From 1,000 on, NumPy's versions print a float16 differently, and the vendor has its own.
    inputs = [np.float16([1, 600]), np.int32([[1, 2]]), np.float32([np.nan, 1])]
    return dump(folder / f"Add.{name}.{tail}", f"net/{name}", inputs, [np.float16([2, np.inf])])


def contents(folder):
    return {f.name.partition("summary")[0]: f.read_bytes() for f in folder.iterdir()}


@needs_shared
@pytest.mark.parametrize("flags", [(), ("-n", 5)])
def test_every_file_is_the_vendors_for_both_record_layouts(tmp_path, cli, flags):
    units = [(0, 0), (1, 1), (2, 0), (3, 0)]
    payloads = [old_record(0), *(new_record(*unit, task=k + 1) for k, unit in enumerate(units))]
    for task, payload in enumerate(payloads):
        record(tmp_path / "d/0", payload, f"{task}.1.{TIME + 9 * task}")
        operator(tmp_path / "d/0", f"{task}.1.{TIME + 9 * task + 1}", f"add{task}")
    vendor("overflow", "-d", tmp_path / "d", "-out", tmp_path / "theirs", *flags)
    assert cli("overflow", "-d", tmp_path / "d", "-out", tmp_path / "ours", *flags).code == 0
    assert contents(tmp_path / "ours") == contents(tmp_path / "theirs")


def test_names_without_a_stream_are_understood(tmp_path, cli):
    record(tmp_path, old_record(), f"7.{TIME}")
    operator(tmp_path, f"7.{TIME}")
    done = cli("overflow", "-d", tmp_path, "-out", tmp_path / "out")
    assert "[Add] net/add\n [AI Core][TaskId:7][StreamId:1][Status:32]" in done.out
    assert "[Max: inf] [Min: 2.0] [Mean: inf]" in done.out


def test_the_dump_is_that_of_the_same_context_thread_and_step(tmp_path):
    record(tmp_path, new_record(0, context=5, thread=2))
    for name, tail in {"early": "4.5.2.0", "thread": "4.5.1.0", "right": "4.5.2.0"}.items():
        operator(tmp_path, f"7.1.{TIME + {'early': -999, 'thread': 0}.get(name, 3)}.{tail}", name)
    assert overflow(tmp_path, tmp_path / "out").overflows[0].op_name == "net/right"


def test_a_damaged_record_costs_only_itself(tmp_path, cli):
    record(tmp_path, new_record(0)[:50], f"7.1.{TIME - 1}")
    record(tmp_path, old_record())
    operator(tmp_path)
    done = cli("overflow", "-d", tmp_path, "-out", tmp_path / "out", "-n", 2)
    assert done.code == 2 and "truncated" in done.err and "net/add" in done.out


def test_without_records_nothing_is_written(tmp_path, cli):
    operator(tmp_path)
    assert cli("overflow", "-d", tmp_path, "-out", tmp_path / "out").code == 0
    assert not (tmp_path / "out").exists()
