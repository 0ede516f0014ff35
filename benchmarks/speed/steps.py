"""What `record`, `check` and comparing cost on one training step of a PyTorch model.

One process runs every way, on one thread, after a step of warming up. It uses the public API
alone, as the release runs it too. The time is the processor's, and the least of a few runs: a
virtual machine can take ten times as long to fill memory that it has not used lately.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import RunFailed

MODELS = {"DistilGPT2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M"}
WAYS = {  # with the most plain steps that each may take, and its target
    "plain": ("a plain step", None, None),
    "record": ("`record`", 3, 2),
    "check": ("`check`", 4, 2.5),
    "recordings": ("comparing two recordings", 3, 2),
    "replay": ("replay with the model", 9, 7),
}
_TOKENS = 128
_ROUNDS, _PATIENCE = 3, 30.0  # a way is repeated until it has had these rounds, or these seconds


def seconds_of(contestant, model, size, has_vendor):
    with tempfile.TemporaryDirectory() as folder:
        words = MODELS[model], str(size.layers), folder, *["msprobe"] * has_vendor
        command = [sys.executable, "-m", __name__, *words]
        done = subprocess.run(command, env=contestant.environment, capture_output=True, text=True)
        if done.returncode:
            raise RunFailed(done.stderr[-2000:])
        return json.loads(Path(folder, "seconds.json").read_text())


def _measure(repository, layers, folder, *vendor):
    import torch
    from transformers import AutoModelForCausalLM

    import opdiff

    torch.set_num_threads(1)
    fewer = {"num_hidden_layers": int(layers)} if int(layers) else {}
    model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32, **fewer)
    seeded = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, _TOKENS), generator=seeded)
    ours, theirs, scratch = (Path(folder, name) for name in ("actual", "reference", "scratch"))

    def step(model):
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    def record(out):
        with opdiff.record(model, out):
            step(model)

    def check(_):
        with opdiff.check() as run:
            step(model)
        return run.result

    def dump(_):
        debugger.start(model=model)
        step(model)
        debugger.stop()
        debugger.step()

    def once(work, out):
        model.zero_grad()
        shutil.rmtree(out, ignore_errors=True)
        start = time.process_time()
        result = work(out)
        assert result is None or result.verdict == "agree", result.summary
        return time.process_time() - start

    def seconds(work, out=scratch):
        times = []
        while len(times) < _ROUNDS and sum(times) < _PATIENCE:
            times.append(once(work, out))
        return min(times)

    step(model)
    once(record, theirs)
    found = {
        "plain": seconds(lambda _: step(model)),
        "record": seconds(record, ours),
        "check": seconds(check),
        "recordings": seconds(lambda _: opdiff.compare(ours, theirs, jobs=1)),
        "replay": seconds(lambda _: opdiff.compare(ours, model=model, step=step, jobs=1)),
    }
    if vendor:  # last, as it changes PyTorch's functions
        from msprobe.pytorch import PrecisionDebugger

        debugger = PrecisionDebugger(task="tensor", dump_path=str(scratch))
        found["msprobe"] = seconds(dump)
    Path(folder, "seconds.json").write_text(json.dumps(found))


if __name__ == "__main__":
    _measure(*sys.argv[1:])
