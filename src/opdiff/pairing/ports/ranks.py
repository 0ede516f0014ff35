"""The recordings of tensor-parallel and pipeline ranks, as one run.

Each rank keeps its own operators, so a culprit has a rank. How a tensor is split is left to the
pairing by values.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opdiff.core.calls import BETWEEN_CALLS, on_rank
from opdiff.core.graph import OUTPUT_TYPE, Graph, Op, Port
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.formats import calls
from opdiff.metrics.copies import same_bytes
from opdiff.pairing.calls.records import tensors

Stage = dict[int, Run]  # the ranks that share some layers


def stages_of(ranks: Mapping[int, Run]) -> list[Stage] | None:
    """The pipeline's stages. None if the ranks share out the batch, and not the model."""
    stages: list[Stage] = []
    for rank, run in sorted(ranks.items()):
        if any(record.type == calls.GATHERED for record in run.ops):
            return None
        firsts = [next(iter(stage.values())) for stage in stages]
        given = _outermost(run, "inputs")[:1]
        peers = (n for n, x in enumerate(firsts) if _share(given, _outermost(x, "inputs")[:1]))
        if (number := next(peers, None)) is not None:
            stages[number][rank] = run
            continue
        is_fed = any(_share(given, _outermost(x, "outputs")) for x in firsts)
        if firsts and weight_shapes(firsts[0]) == weight_shapes(run) and not is_fed:
            return None
        stages.append({rank: run})
    return stages


def weight_shapes(run: Run) -> dict[str, tuple[int, ...]]:
    weights = (x for x in run.ops if x.type == "Variable")
    return {x.name: tensor.shape for x in weights for _, tensor in tensors(x.outputs)}


def as_one_run(stages: Sequence[Stage], path: str) -> Run:
    """A record's `timestamp` becomes the number of its stage."""
    stages = [{rank: _with_lost_edges(run) for rank, run in x.items()} for x in stages]
    runs = {rank: run for stage in stages for rank, run in stage.items()}
    if len(runs) == 1:
        return next(iter(runs.values()))
    keyed, records, results = [], {}, list[Port]()
    for number, stage in enumerate(stages):
        places = {name: n for n, name in enumerate(_graph(next(iter(stage.values()))).ops)}
        earlier = stages[number - 1] if number else {}
        fed = [
            x
            for rank, run in earlier.items()
            for x in _results(run, rank)
            if calls.is_forward(x.op)
        ]
        for rank, run in stage.items():
            is_last, place = stage is stages[-1], 0
            results += [x for x in _results(run, rank) if is_last or not calls.place_of(x.op)]
            for op in (x for x in _graph(run).ops.values() if x.type != OUTPUT_TYPE):
                place, is_forward = places.get(op.name, place), calls.is_forward(op.name)
                turn = number if is_forward or op.type == "Variable" else 2 * len(stages) - number
                keyed.append(((turn, place, rank), _linked(op, rank, stage, fed)))
            for x in run.ops:
                name, parent = on_rank(x.name, rank), x.parent and on_rank(x.parent, rank)
                records[name] = x._replace(name=name, parent=parent, timestamp=number)
    ordered = [op for _, op in sorted(keyed, key=lambda x: x[0])]
    ordered.append(Op(f"Node_{OUTPUT_TYPE}", OUTPUT_TYPE, inputs=tuple(results)))
    ops = {op.name: op._replace(id=n) for n, op in enumerate(ordered)}
    first, notes = runs[min(runs)], dict.fromkeys(x for run in runs.values() for x in run.notes)
    kept, graph = [records[x] for x in ops if x in records], replace(_graph(first), ops=ops)
    return replace(first, path=path, ops=kept, graph=graph, notes=tuple(notes))


def _with_lost_edges(run: Run) -> Run:
    """A recording cannot follow a tensor into a DTensor. Equal files and names show its way."""
    ops, weights, makers = dict(_graph(run).ops), dict[str, list[Port]](), dict[str, Port]()
    backward: dict[str, tuple[Port, ...]] = {}  # by module: what its backward calls read
    for op in ops.values():
        if op.type == "Variable":
            weights.setdefault(op.name.rpartition(".")[0], []).append(Port(op.name, 0))
        elif (place := calls.place_of(op.name)) and place.side == "backward":
            module = calls.module_of(place.call)
            backward[module] = (*backward.get(module, ()), *op.inputs)
    for record in run.ops:
        op, place = ops[record.name], calls.place_of(record.name)
        lost: Sequence[Port] = ()
        if place and place.side in ("forward", "backward"):
            lost = weights.get(calls.module_of(place.call), ())
        elif place and len(op.inputs) == (place.side == "grad"):
            lost = [makers[x.path] for _, x in tensors(record.outputs) if x.path in makers]
        elif op.type == calls.GRADIENT and len(op.inputs) == 1:
            lost = backward.get(op.inputs[0].op.rpartition(".")[0], ())
        ops[op.name] = op._replace(inputs=(*op.inputs, *(x for x in lost if x not in op.inputs)))
        makers |= {x.path: Port(op.name, slot) for slot, x in tensors(record.outputs) if place}
    return replace(run, graph=replace(_graph(run), ops=ops))


def _linked(op: Op, rank: int, stage: Stage, fed: Sequence[Port]) -> Op:
    """Ranks talk unseen, so an operator may have read whatever it read on the other ranks."""
    if op.type == "Data" and fed:
        return op._replace(name=on_rank(op.name, rank), type=BETWEEN_CALLS, inputs=tuple(fed))
    inputs = [Port(on_rank(name, rank), slot) for name, slot in op.inputs]
    for peer, run in stage.items():
        if peer != rank and (twin := _graph(run).ops.get(op.name)):
            shared = (x for x in twin.inputs if x.op in _graph(stage[rank]).ops)
            inputs += [Port(on_rank(name, peer), slot) for name, slot in shared]
    return op._replace(name=on_rank(op.name, rank), inputs=tuple(inputs))


def _graph(run: Run) -> Graph:
    assert run.graph
    return run.graph


def _results(run: Run, rank: int) -> Iterator[Port]:
    return (Port(on_rank(name, rank), slot) for name, slot in _graph(run).outputs)


def _outermost(run: Run, way: str) -> list[Tensor]:
    """The inputs or the outputs of the model's first call."""
    places = ((x, calls.place_of(x.name)) for x in run.ops if not x.parent)
    first = next((x for x, place in places if place and place.side == "forward"), None)
    return [x for _, x in tensors(getattr(first, way))] if first else []


def _share(given: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return any(x.nbytes == y.nbytes and same_bytes(x, [y])[0] for x in given for y in others)
