"""Seeded inputs like those the models were trained on. Noise would give unlike activations."""

import json
import re
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from opdiff.emulation.corruptions import IMAGENET_MEAN, IMAGENET_STD

SAMPLE_RATE, SPEECH_SECONDS, TOKENS = 16000, 10, 64
HELLO_WORLD, PACE = "həlˈoʊ wˈɜːld", 1.065
PHOTOGRAPHS = ("chelsea", "coffee", "astronaut", "rocket")  # in scikit-image's wheel


def photographs(batch, seed, mean=IMAGENET_MEAN, std=IMAGENET_STD, axes=(0, 3, 1, 2)):
    """Random crops of real photographs, normalised."""
    from PIL import Image
    from skimage import data

    rng = np.random.default_rng(seed)
    crops = []
    for index in range(batch):
        photo = Image.fromarray(getattr(data, PHOTOGRAPHS[(seed + index) % len(PHOTOGRAPHS)])())
        side = int(min(photo.size) * rng.uniform(0.7, 1))
        left, top = (int(rng.integers(extent - side + 1)) for extent in photo.size)
        crops.append(photo.resize((224, 224), box=(left, top, left + side, top + side)))
    pixels = (np.stack(crops) / 255 - mean) / std
    return {"pixel_values": np.ascontiguousarray(pixels.transpose(axes), np.float32)}


def _prose():
    """Sentences of Python's language reference."""
    from pydoc_data.topics import topics

    return re.findall(r"(?<=\. )[A-Z][a-z ,]{40,}\.", " ".join(" ".join(topics.values()).split()))


def printed_page(seed, width=256, height=128):
    """A few lines of black text, for a text detector."""
    from PIL import Image, ImageDraw, ImageFont

    rng, page = np.random.default_rng(seed), Image.new("RGB", (width, height), "white")
    for top in range(6, height - 30, 40):
        font = ImageFont.load_default(int(rng.integers(18, 28)))
        ImageDraw.Draw(page).text((6, top), str(rng.choice(_prose())), "black", font)
    pixels = np.asarray(page, np.float32) / 127.5 - 1
    return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}


def _tokenizer(repository):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def prompts(repository, batch, seed):
    rng, tokenizer = np.random.default_rng(seed), _tokenizer(repository)
    rows = [tokenizer.encode(" ".join(rng.choice(_prose(), TOKENS))) for _ in range(batch)]
    return {"input_ids": np.array([row.ids[:TOKENS] for row in rows], np.int64)}


def sentences(repository, batch, seed, tokens=TOKENS):
    """All but the first of several rows are padded."""
    prose, tokenizer = _prose(), _tokenizer(repository)
    tokenizer.enable_padding(length=tokens)
    rng = np.random.default_rng(seed)
    rows = []
    for row in range(batch):
        full = row == 0 and batch > 1
        tokenizer.enable_truncation(tokens if full else int(tokens * rng.uniform(0.4, 0.9)))
        rows.append(tokenizer.encode(" ".join(rng.choice(prose, tokens // 4))))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {k: np.array([getattr(row, f) for row in rows], np.int64) for k, f in fields.items()}


def _syllable(rng):
    """A synthetic vowel, and a pause."""
    time = np.arange(int(SAMPLE_RATE * rng.uniform(0.12, 0.35))) / SAMPLE_RATE
    pitch = rng.uniform(100, 220)
    phase = 2 * np.pi * pitch * time * (1 + rng.uniform(-0.3, 0.3) * time)
    harmonics = np.arange(1, 30)[:, None]
    formants = rng.uniform((300, 900, 2300), (800, 2200, 3200))
    gains = (1 / (1 + ((harmonics * pitch - formants) / 90) ** 2)).sum(1, keepdims=True)
    voiced = (gains / harmonics * np.sin(harmonics * phase)).sum(0) * np.hanning(time.size)
    sound = np.pad(0.3 * voiced, (0, int(SAMPLE_RATE * rng.exponential(0.05))))
    return sound + rng.normal(0, 0.002, sound.size)


def _clips(batch, seed):
    rng = np.random.default_rng(seed)
    return [
        np.concatenate([_syllable(rng) for _ in range(rng.integers(15, 30))]) for _ in range(batch)
    ]


def speech(repository, batch, seed):
    """Log-mel features of synthetic vowels, followed by silence as a short recording is."""
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(repository)
    features = extract(
        _clips(batch, seed),
        sampling_rate=SAMPLE_RATE,
        return_tensors="np",
        max_length=SAMPLE_RATE * SPEECH_SECONDS,
    ).input_features
    return {"input_features": features.astype(np.float32)}


def waveforms(batch, seed):
    """One second of synthetic vowels, normalised as wav2vec2 expects."""
    sound = np.stack([clip[:SAMPLE_RATE] for clip in _clips(batch, seed)])
    sound = (sound - sound.mean(1, keepdims=True)) / sound.std(1, keepdims=True)
    return {"input_values": sound.astype(np.float32)}


def sung(seed, length=43844):
    """Two seconds of synthetic vowels, for Basic Pitch."""
    sound = np.resize(_clips(1, seed)[0], (1, length, 1))
    return {"serving_default_input_2:0": sound.astype(np.float32)}


def pcm(seed):
    """One second of synthetic vowels as 16-bit values, as openWakeWord reads them."""
    sound = np.round(32767 * _clips(1, seed)[0][None, :SAMPLE_RATE].clip(-1, 1))
    return {"input": sound.astype(np.float32)}


def phonemes(repository, voice, batch, seed):
    """Two words for Piper, whatever the seed, set so that two runs of it are comparable.

    Both noise scales are 0, so its random numbers differ between runs but reach nothing. Each
    phoneme's duration is rounded up to whole frames, and one other count would shift all later
    sound. At this pace, every duration is at least 3% from a whole number.
    """
    settings = Path(hf_hub_download(repository, f"{voice}.json")).read_bytes()
    table = json.loads(settings)["phoneme_id_map"]
    ids = [table[symbol][0] for symbol in "_".join(f"^{HELLO_WORLD}$")]
    return {
        "input": np.array([ids] * batch, np.int64),
        "input_lengths": np.full(batch, len(ids), np.int64),
        "scales": np.array([0, PACE, 0], np.float32),
    }
