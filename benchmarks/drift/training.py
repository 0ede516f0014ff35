"""A very small transformer and CNN, each with data that it can learn, and two loops."""

import tempfile
from typing import NamedTuple

import torch
from torch import nn

import opdiff

STEPS, BATCH, TOKENS, WORDS = 300, 8, 16, 64


class Job(NamedTuple):
    network: str
    loop: str
    arithmetic: str  # of the device. The reference is float32


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(x, y, 3, stride, 1), nn.BatchNorm2d(y), nn.ReLU())
                for x, y, stride in ((3, 8, 1), (8, 16, 2), (16, 16, 2))
            )
        )
        self.head = nn.Linear(16, 10)

    def forward(self, pixels, labels):
        scores = self.head(self.blocks(pixels).mean((2, 3)))
        return {"loss": nn.functional.cross_entropy(scores.float(), labels)}


def model_of(job, seed, is_device):
    torch.manual_seed(seed)
    has_other_kernels = is_device and job.arithmetic == "float32"
    if job.network == "cnn":
        return Cnn().to(memory_format=torch.channels_last) if has_other_kernels else Cnn()
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    attention = "eager" if has_other_kernels else "sdpa"
    config = LlamaConfig(
        vocab_size=WORDS,
        num_hidden_layers=2,
        use_cache=False,
        attn_implementation=attention,
        **sizes,
    )
    return LlamaForCausalLM(config)


def data_of(job, seed):
    random, count = torch.Generator().manual_seed(seed), STEPS * BATCH
    if job.network == "cnn":
        labels = torch.randint(10, (count,), generator=random)
        patterns, noise = (torch.randn(n, 3, 8, 8, generator=random) for n in (10, count))
        return {"pixels": patterns[labels] + 1.5 * noise, "labels": labels}
    followers = torch.randint(WORDS, (WORDS, 3), generator=random)  # a Markov chain
    words = [torch.randint(WORDS, (count,), generator=random)]
    while len(words) < TOKENS:
        words.append(followers[words[-1], torch.randint(3, (count,), generator=random)])
    return dict.fromkeys(("input_ids", "labels"), torch.stack(words, 1))


def train(job, seed, out, is_device, plant=None):
    """Returns what `plant(model, optimiser)` does."""
    model, data = model_of(job, seed, is_device), data_of(job, seed)
    if job.network == "cnn":
        optimiser = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9, weight_decay=5e-4)
    else:
        optimiser = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.1)
    planted = plant and plant(model, optimiser)
    dtype = getattr(torch, job.arithmetic) if is_device else torch.float32
    with opdiff.record(model, out, statistics=True):
        (with_trainer if job.loop == "Trainer" else plainly)(model, optimiser, data, dtype)
    return planted


def plainly(model, optimiser, data, dtype):
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=dtype is torch.float16)
    for start in range(0, STEPS * BATCH, BATCH):
        with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
            loss = model(**{key: x[start : start + BATCH] for key, x in data.items()})["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()


def with_trainer(model, optimiser, data, dtype):
    """It shuffles, clips the gradients, warms the rate up and lets it fall."""
    from accelerate.state import AcceleratorState
    from transformers import PrinterCallback, Trainer, TrainingArguments

    AcceleratorState._reset_state(reset_partial_state=True)  # or it keeps the last run's precision
    rows = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=STEPS,
            warmup_steps=20,
            use_cpu=True,
            bf16=dtype is torch.bfloat16,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimiser, None))
        trainer.remove_callback(PrinterCallback)
        trainer.train()
