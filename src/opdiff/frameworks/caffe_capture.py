"""Every top of a Caffe network."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from opdiff.core.dtypes import Array
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.formats.recording import Entry, Recording, unusable
from opdiff.frameworks.caffe_model import CaffeModel


class CaffeCapture:
    framework = "caffe"

    def __init__(self, path: Path, weights: Path | None) -> None:
        self._model = CaffeModel(path, weights)
        self.inputs = self._model.inputs

    def write(self, feeds: Mapping[str, Array], recording: Recording) -> None:
        model = self._model
        self._write_inputs(feeds, recording)
        held = {port: feeds[blob] for blob, port in model.fed.items()}
        unread = Counter(port for _, producers in model.layers for port in producers)
        for layer, producers in model.layers:
            tops = []
            if layer.tops and all(port in held for port in producers):
                bottoms = [held[port] for port in producers]
                tops = model.run(layer, bottoms, model.blobs.get(layer.name, []))
            outputs = {
                slot: recording.save(layer.name, slot, tops[slot])
                if slot < len(tops)
                else unusable(Message("frameworks.no_top", slot=slot, layer=layer.name))
                for slot in range(len(layer.tops))
            }
            recording.add(layer.name, layer.type, outputs, producers)
            held |= {Port(layer.name, slot): array for slot, array in enumerate(tops)}
            unread.subtract(producers)
            held = {port: array for port, array in held.items() if unread[port] > 0}

    def _write_inputs(self, feeds: Mapping[str, Array], recording: Recording) -> None:
        fed: dict[str, dict[int, Entry]] = {}
        for blob, port in self._model.fed.items():
            # Tools name an input after its layer or after its blob, so it is listed as both.
            name = self._model.input_port(blob)
            entry = recording.save(*name, feeds[blob])
            for op, slot in (name, port):
                fed.setdefault(op, {})[slot] = entry
        for op, entries in fed.items():
            recording.add(op, "Data", entries)
