"""pyACL. A call out of order, a wrong size or a stale handle gets the vendor's error code."""

import functools
import itertools
import json
import math
import os
import re
import shutil
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from opdiff.core.dtypes import BY_GE_NUMBER
from opdiff.formats.runs import find_runs
from tests.devices.cann import CHIP, log
from tests.devices.cann.compiled import faults, read_om

BAD_PARAMETER, NOT_INITIALISED, INITIALISED_TWICE, BAD_FILE = 100000, 100001, 100002, 100003
BAD_DUMP_CONFIG, DUMP_RUNNING, DUMP_NOT_RUNNING = 100009, 100044, 100045
BAD_DEVICE, NO_CONTEXT, NOT_SUPPORTED, EXECUTION_FAILED = 107001, 107002, 200001, 507011

_state = SimpleNamespace(is_started=False, device=None, context=None, dump=None, error=None)
_held, _handles = {}, itertools.count(1)


class _Refusal(Exception):
    pass


def _require(condition, code, why=""):
    if not condition:
        raise _Refusal(code, why)


def _status(function, has_value=False):
    @functools.wraps(function)
    def call(*arguments):
        log(function.__name__, arguments)
        try:
            value, status = function(*arguments), 0
        except _Refusal as refusal:
            value, (status, _state.error) = 0, refusal.args
            log("refused", [function.__name__, status])
        return (value, status) if has_value else status

    return call


_value_and_status = functools.partial(_status, has_value=True)


def _new(kind, **fields):
    _held[handle := next(_handles)] = SimpleNamespace(kind=kind, **fields)
    return handle


def _get(handle, *kinds):
    _require(handle in _held and _held[handle].kind in kinds, BAD_PARAMETER, f"Not a {kinds[0]}.")
    return _held[handle]


def _releasing(kind):
    @_status
    def release(handle):
        _get(handle, kind)
        del _held[handle]

    return staticmethod(release)


@_status
def init():
    _require(not _state.is_started, INITIALISED_TWICE)
    _state.is_started = True


@_status
def finalize():
    _require(_state.device is None, BAD_PARAMETER, "The device was not reset.")
    log("leaked", [x.kind for x in _held.values() if x.kind not in ("bytes", "result")])


def get_soc_name():
    return None if _state.device is None else CHIP


def get_recent_err_msg():
    return _state.error


def create_data_buffer(address, size):
    assert size <= len(_get(address, "device").data)
    return _new("buffer", data=_held[address].data[:size])


def create_tensor_desc(dtype, shape, layout):
    assert isinstance(shape, list)
    return _new("tensor", shape=shape)


def get_tensor_desc_num_dims(desc):
    return len(_get(desc, "result").shape)


@_value_and_status
def get_tensor_desc_dim_v2(desc, axis):
    return _get(desc, "result").shape[axis]


destroy_data_buffer = _releasing("buffer")
destroy_tensor_desc = _releasing("tensor")


class util:
    def bytes_to_ptr(data):
        assert isinstance(data, bytes)
        return _new("bytes", data=np.frombuffer(data, np.uint8))

    def ptr_to_bytes(address, size):
        return _get(address, "host").data[:size].tobytes()


class rt:
    free, free_host = _releasing("device"), _releasing("host")

    @_status
    def set_device(number):
        _require(_state.is_started, NOT_INITIALISED)
        _require(number in (0, 1), BAD_DEVICE, "EE1001: The device id is out of range.")
        _state.device = number

    @_status
    def reset_device(number):
        _require(number == _state.device and not _state.context, BAD_PARAMETER)
        _state.device = None

    @_value_and_status
    def create_context(number):
        _require(number == _state.device, BAD_DEVICE)
        _state.context = _new("context")
        return _state.context

    @_status
    def destroy_context(context):
        _get(context, "context")
        _state.context = None
        del _held[context]

    @_value_and_status
    def malloc(size, policy):
        _require(_state.context, NO_CONTEXT)
        _require(size > 0, BAD_PARAMETER)
        return _new("device", data=np.zeros(size, np.uint8))

    @_value_and_status
    def malloc_host(size):
        _require(size > 0, BAD_PARAMETER)
        return _new("host", data=np.zeros(size, np.uint8))

    @_status
    def memcpy(target, room, source, count, kind):
        sides = {1: ("device", "bytes"), 2: ("host", "device")}[kind]
        target, source = (_get(*pair).data for pair in zip((target, source), sides, strict=True))
        _require(0 < count <= min(room, len(source)) and room <= len(target), BAD_PARAMETER)
        target[:count] = source[:count]


def _slots(desc, role):
    return getattr(_get(desc, "desc").model.compiled, role)


def _telling(role, field):
    return staticmethod(lambda desc, index: _slots(desc, role)[index][field])


def _dims(role):
    @_value_and_status
    def get_dims(desc, index):
        return {"dims": _slots(desc, role)[index]["dims"]}

    return staticmethod(get_dims)


def _choose(model, index, flag, gear):
    model = _get(model, "model")
    compiled = model.compiled
    _require(flag in compiled.flags and index == len(compiled.inputs) - 1, BAD_PARAMETER)
    _require(gear in compiled.gears, BAD_PARAMETER, f"{gear} is not among {compiled.gears}.")
    model.gear = gear


class mdl:
    unload, destroy_desc = _releasing("model"), _releasing("desc")
    destroy_dataset = _releasing("dataset")
    get_input_name_by_index = _telling("inputs", "name")
    get_output_name_by_index = _telling("outputs", "name")
    get_input_size_by_index = _telling("inputs", "size")
    get_output_size_by_index = _telling("outputs", "size")
    get_input_data_type = _telling("inputs", "dtype")
    get_output_data_type = _telling("outputs", "dtype")
    get_input_dims, get_output_dims = _dims("inputs"), _dims("outputs")

    @_status
    def init_dump():
        _require(_state.is_started, NOT_INITIALISED)
        _require(_state.dump is None, DUMP_RUNNING)
        _state.dump = {}

    @_status
    def set_dump(path):
        _require(_state.dump is not None, DUMP_NOT_RUNNING)
        config = json.loads(Path(path).read_text())["dump"]
        folder = config["dump_path"]
        _require(os.path.isdir(folder) and re.fullmatch(r"[\w./-]+", folder), BAD_DUMP_CONFIG)
        _require(config["dump_mode"] in ("all", "input", "output"), BAD_DUMP_CONFIG)
        _state.dump = config

    @_status
    def finalize_dump():
        _require(_state.dump is not None, DUMP_NOT_RUNNING)
        _state.dump = None

    @_value_and_status
    def load_from_file(path):
        _require(_state.context, NO_CONTEXT)
        _require(os.path.isfile(path), BAD_FILE)
        compiled = read_om(path)
        _require(compiled.flags["soc_version"] == CHIP, BAD_FILE, "It is for another chip.")
        listed = [each["model_name"] for each in (_state.dump or {}).get("dump_list", ())]
        dump = _state.dump if Path(path).stem in listed else None
        return _new("model", compiled=compiled, dump=dump, gear=None)

    def create_desc():
        return _new("desc")

    @_status
    def get_desc(desc, model):
        _get(desc, "desc").model = _get(model, "model")

    def get_num_inputs(desc):
        return len(_slots(desc, "inputs"))

    def get_num_outputs(desc):
        return len(_slots(desc, "outputs"))

    def create_dataset():
        return _new("dataset", buffers=[], shapes={})

    @_value_and_status
    def add_dataset_buffer(dataset, buffer):
        _get(dataset, "dataset").buffers.append(_get(buffer, "buffer").data)
        return dataset

    @_value_and_status
    def set_dataset_tensor_desc(dataset, desc, index):
        _get(dataset, "dataset").shapes[index] = _get(desc, "tensor").shape
        return dataset

    def get_dataset_tensor_desc(dataset, index):
        return _new("result", shape=_get(dataset, "dataset").shapes[index])

    @_value_and_status
    def get_dynamic_batch(desc):
        compiled = _get(desc, "desc").model.compiled
        return {"batchCount": len(compiled.gears) * ("dynamic_batch_size" in compiled.flags)}

    @_value_and_status
    def get_dynamic_hw(desc, index):
        compiled = _get(desc, "desc").model.compiled
        return {"hwCount": len(compiled.gears) * ("dynamic_image_size" in compiled.flags)}

    @_status
    def set_dynamic_batch_size(model, dataset, index, size):
        _choose(model, index, "dynamic_batch_size", [size])

    @_status
    def set_dynamic_hw_size(model, dataset, index, height, width):
        _choose(model, index, "dynamic_image_size", [height, width])

    @_status
    def set_input_dynamic_dims(model, dataset, index, gear):
        axes = [x for dims in _get(model, "model").compiled.shapes.values() for x in dims]
        _require(gear["dimCount"] == len(gear["dims"]) == len(axes), BAD_PARAMETER)
        free = [n for n, (least, most) in zip(gear["dims"], axes, strict=True) if least != most]
        _choose(model, index, "dynamic_dims", free)

    @_value_and_status
    def get_cur_output_dims(desc, index):
        model = _get(desc, "desc").model
        _require(-1 not in model.compiled.outputs[index]["dims"], NOT_SUPPORTED)
        return {"dims": model.shapes[index]}

    @_status
    def execute(model, inputs, outputs):
        model, inputs = _get(model, "model"), _get(inputs, "dataset")
        outputs, compiled = _get(outputs, "dataset"), model.compiled
        for dataset, slots in ((inputs, compiled.inputs), (outputs, compiled.outputs)):
            _require(len(dataset.buffers) == len(slots), BAD_PARAMETER, "Too few buffers.")
            for buffer, slot in zip(dataset.buffers, slots, strict=True):
                _require(len(buffer) >= slot["size"], BAD_PARAMETER, f"{slot} has no room.")
        if os.environ.get("STAND_IN_EXECUTE") == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        is_sound = os.environ.get("STAND_IN_EXECUTE") != "fail"
        _require(is_sound, EXECUTION_FAILED, "EZ9999: The aicore execution is abnormal.")
        results = _run(model, inputs)
        for index, (buffer, slot) in enumerate(zip(outputs.buffers, compiled.outputs, strict=True)):
            array = results[slot["name"].split(":", 2)[2]]
            _require(len(buffer) >= array.nbytes, EXECUTION_FAILED, f"{slot} has no room.")
            buffer[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
            outputs.shapes[index] = list(array.shape)
        model.shapes = outputs.shapes


def _feeds(model, inputs, network):
    compiled = model.compiled
    _require(model.gear or not compiled.gears, BAD_PARAMETER, "No gear was chosen.")
    sizes = itertools.cycle(model.gear or [None])
    for index, wanted in enumerate(network.inputs):
        slot, ranges = compiled.inputs[index], compiled.shapes[wanted.name]
        shape = inputs.shapes.get(index) or [n if n >= 0 else next(sizes) for n in slot["dims"]]
        _require(None not in shape, BAD_PARAMETER, "A dynamic input has no description.")
        dtype, count = BY_GE_NUMBER[slot["dtype"]], math.prod(shape)
        array = dtype.decode(inputs.buffers[index], count).reshape(shape)
        array = compiled.preprocessed(array) if compiled.aipp and not index else array
        is_inside = all(a <= n <= b for n, (a, b) in zip(array.shape, ranges, strict=True))
        _require(is_inside, BAD_PARAMETER, f"{shape} is outside {ranges}.")
        yield wanted.name, array.astype(wanted.dtype)


def _run(model, inputs):
    with tempfile.TemporaryDirectory() as scratch:
        network = model.compiled.model(scratch)
        emulator = model.compiled.emulator(network, dict(_feeds(model, inputs, network)))
        if not model.dump or os.environ.get("STAND_IN_EXECUTE") == "nothing":
            return emulator.run(faults(emulator)).outputs
        root = model.dump["dump_path"]
        outputs = emulator.write_dumps(root, faults(emulator), model.dump["dump_mode"]).outputs
    if inputs.shapes:  # a dynamic model is dumped in parts
        (whole,) = find_runs(root)
        (part := whole.parents[2] / "part/2/0").mkdir(parents=True)
        for path in sorted(whole.iterdir())[::2]:
            shutil.move(path, part)
    return outputs
