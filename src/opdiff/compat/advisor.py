"""advisor_summary.txt, in the vendor's three lines, from our diagnosis."""

from opdiff.core.graph import INPUT_TYPES
from opdiff.core.result import Comparison


def summary(result: Comparison) -> str:
    kind, index, advice = "Global Consistency", "NA", result.summary
    if result.culprits:
        first = result.culprits[0]
        if first.cause in ("overflow", "hidden_overflow"):
            kind = "FP16 Overflow"
        elif first.op_type in INPUT_TYPES:
            kind = "Input Inconsistent"
        index = str(next(op.group for op in result.ops if op.name == first.op))
        advice = " ".join((advice, first.evidence, first.remedy.advice, first.remedy.flag or ""))
    elif result.verdict == "inconclusive":
        kind = "NA"
    one_line = " ".join(advice.split())
    return f"Detection Type: {kind}\nOperator Index: {index}\nExpert Advice: {one_line}\n"
