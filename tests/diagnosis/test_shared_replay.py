"""The answer does not depend on how many processes replay the operators."""

import json
import subprocess
import sys

from opdiff.core.graph import Graph
from opdiff.formats.graphs import write_graph
from tests.diagnosis.runs import HandMade, half, normal


def test_processes_find_the_culprits_and_causes_that_one_does(tmp_path):
    x = normal(4, 64).astype("f2")
    run = HandMade(tmp_path).add("in", "Data", [], half(x)).add("other", "Data", [], half(x[::-1]))
    sound = half(x.clip(x[::-1]))
    wrong = {19: x.clip(None, x[::-1]), 20: 3 * sound[0]}
    for number in range(48):
        actual = wrong.get(number, sound[0])
        run.add(f"op{number}", "Maximum", ["in", "other"], (actual, sound[1]))
    write_graph(Graph("net", run.ops), tmp_path / "graph.json")

    def report(jobs):
        flags = ["-m", "npu", "-g", "reference", "-f", "graph.json", "-out", jobs, "--jobs", jobs]
        subprocess.run([sys.executable, "-m", "opdiff", "compare", *flags], cwd=tmp_path)
        found = json.loads((tmp_path / jobs / "report.json").read_text())
        return [(x["op"], x["cause"], x["evidence"]) for x in found["culprits"]], found["ops"]

    culprits, ops = report("3")
    assert sorted(each[:2] for each in culprits) == [("op19", "variant"), ("op20", "scale")]
    assert (culprits, ops) == report("1")
