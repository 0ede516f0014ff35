"""Kernels to a device's graph: dtypes and layouts are chosen, and conversions inserted."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from opdiff.core import layouts
from opdiff.core.dtypes import BY_NAME, FLOAT32, DType
from opdiff.core.graph import OUTPUT_TYPE, Op, Port, TensorInfo
from opdiff.core.layouts import Shape
from opdiff.emulation.fusion import VIEW
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.operators import ELEMENTWISE, lower
from opdiff.emulation.trace import Trace


class Instruction(NamedTuple):
    """An operator, with all that is known of it. `listing` leaves what a graph file would say."""

    op: Op
    kernel: Kernel | None = None  # None: it only holds or moves `value`
    value: str = ""  # the model's name for the first output
    groups: int = 1  # of the filter that it holds or moves


class Arrangement(NamedTuple):
    """A layout, and how it reads the logical axes."""

    layout: str
    origin_layout: str


_MATRIX, _PLAIN = Arrangement("FRACTAL_NZ", "ND"), Arrangement("ND", "ND")
_IMAGE, _FILTER = Arrangement("NC1HWC0", "NCHW"), Arrangement("FRACTAL_Z", "NCHW")
_VOLUME, _FILTER_3D = Arrangement("NDC1HWC0", "NCDHW"), Arrangement("FRACTAL_Z_3D", "NCDHW")


class _Held(NamedTuple):
    """Where a value is. After an elided reshape, `info` is not what its producer states."""

    port: Port
    info: TensorInfo

    @property
    def dtype(self) -> DType:
        assert self.info.dtype
        return self.info.dtype

    @property
    def form(self) -> Arrangement:
        return Arrangement(str(self.info.layout), str(self.info.origin_layout))


def compile_steps(
    trace: Trace,
    kernels: Iterable[Kernel],
    precision: DType,
    keep: Collection[str],
    numbers: Iterator[int],
) -> list[Instruction]:
    """The operators in running order. Those with an original in `keep` work in float32.

    Inserted operators are named with `numbers`.
    """
    program = _Emitter(trace, numbers)
    kernels = list(kernels)
    axes = "NHWC" if any(x.attrs.get("data_format") == "NHWC" for x in kernels) else "NCHW"
    for index, given in enumerate(trace.model.inputs):
        program.add_input(given.name, index, axes)
    for kernel in kernels:
        if kernel.type == VIEW:
            program.views[kernel.outputs[0]] = kernel.inputs[0]
        else:
            is_kept = any(node.name in keep for node in kernel.originals)
            program.add_kernel(kernel, FLOAT32 if is_kept else precision)
    program.add_outputs()
    return program.steps


class _Emitter:
    def __init__(self, trace: Trace, numbers: Iterator[int]) -> None:
        self.trace = trace
        self.steps: list[Instruction] = []
        self.names: set[str] = set()
        self.views: dict[str, str] = {}  # each elided reshape's result, and its source
        self.made: dict[str, _Held] = {}
        self.converted: dict[tuple[str, DType, Arrangement, int], _Held] = {}
        self.inserted = numbers

    def add_input(self, name: str, index: int, axes: str) -> None:
        shape = self.trace[name].shape
        form = Arrangement(axes, axes) if len(shape) == 4 else _PLAIN
        info = self._info(name, self._dtype(name), form)._replace(origin=None)
        op = Op(self.trace.model.input_name(name), "Data", outputs=(info,), attrs={"index": index})
        self.made[name] = _Held(Port(self._append(Instruction(op, value=name)), 0), info)

    def add_kernel(self, kernel: Kernel, precision: DType) -> None:
        forms, result = self._forms(kernel)
        dtypes = [self._dtype(name, precision) for name in kernel.inputs]
        groups = kernel.attrs.get("groups", 1)
        inputs = [
            self._fetch(name, dtype, form, groups if form in (_FILTER, _FILTER_3D) else 1)
            for name, dtype, form in zip(kernel.inputs, dtypes, forms, strict=True)
        ]
        outputs = [self._info(v, self._dtype(v, precision), result) for v in kernel.outputs]
        attrs = dict(kernel.attrs)
        if kernel.type == "Cast":
            attrs = _cast_attrs(dtypes[0], self._dtype(kernel.outputs[0], precision))
        op = _reading(inputs, kernel.name, kernel.type, attrs)
        op = op._replace(
            originals=tuple(node.name for node in kernel.originals),
            original_types=tuple(lower(node, self.trace).type for node in kernel.originals),
        )
        name = self._append(
            Instruction(op._replace(outputs=tuple(outputs)), kernel, kernel.outputs[0])
        )
        for slot, value in enumerate(kernel.outputs):
            self.made[value] = _Held(Port(name, slot), outputs[slot])

    def add_outputs(self) -> None:
        results = [self._fetch(v, self._dtype(v), self._plain(v)) for v in self.trace.model.outputs]
        self._append(
            Instruction(_reading(results, "Node_Output", OUTPUT_TYPE, {})._replace(originals=()))
        )

    def _forms(self, kernel: Kernel) -> tuple[list[Arrangement], Arrangement]:
        """The layouts of a kernel's inputs, and of its outputs."""
        shapes = [self.trace[name].shape for name in kernel.inputs]
        shape = self.trace[kernel.outputs[0]].shape
        forms = [self._plain(name) for name in kernel.inputs]
        if kernel.forms:
            result, *stated = (Arrangement(*form) for form in kernel.forms)
            return [*stated, *forms[len(stated) :]], result
        if kernel.layouts == "convolution":
            image, weights = (_VOLUME, _FILTER_3D) if len(shape) == 5 else (_IMAGE, _FILTER)
            return [image, weights, *(image if x == shape else _PLAIN for x in shapes[2:])], image
        if kernel.layouts == "matrix":
            return [_MATRIX, _MATRIX, *forms[2:]], _MATRIX
        if kernel.layouts == "image":
            return [_IMAGE, *forms[1:]], _IMAGE
        whole = [slot for slot, each in enumerate(shapes) if each == shape]
        if kernel.layouts == "any" and whole:
            held = self.made.get(kernel.inputs[whole[0]])
            broadcasts = kernel.body[0].op_type in ELEMENTWISE and any(
                layouts.squeezed(each) for each in shapes if each != shape
            )
            form = held.form if held and not broadcasts else forms[whole[0]]
            return [form if slot in whole else old for slot, old in enumerate(forms)], form
        keeps_axes = forms and kernel.type != "TransposeD" and len(shapes[0]) == len(shape)
        return forms, forms[0] if keeps_axes else _PLAIN

    def _plain(self, name: str) -> Arrangement:
        held = self.made.get(name)
        axes = held.form.origin_layout if held else "ND"
        return Arrangement(axes, axes) if len(axes) == len(self.trace[name].shape) else _PLAIN

    def _fetch(self, name: str, dtype: DType, form: Arrangement, groups: int = 1) -> _Held:
        """`name` in this dtype and layout, through whatever operators that takes."""
        key = (name, dtype, form, groups)
        if key not in self.converted:
            self.converted[key] = self._convert(*key)
        return self.converted[key]

    def _convert(self, name: str, dtype: DType, form: Arrangement, groups: int) -> _Held:
        info, held = self._info(name, dtype, form, groups), self.made.get(name)
        if self.trace.is_constant(name):
            return self._insert("Const", name, [], info, {}, groups)
        if held and held.form == form:
            return self._cast(name, held, dtype)
        if form.layout in layouts.TILED:
            source = self._fetch(name, dtype, self._plain(name))
            return self._relay(name, source._replace(info=_untiled(info)), info, groups)
        if held is None:
            viewed = self.views[name]
            source = self._fetch(viewed, dtype, self._plain(viewed))
        elif held.form.layout not in layouts.TILED:
            source = self._fetch(name, dtype, held.form)
        elif held.dtype is dtype:
            source = self._relay(name, held, _untiled(held.info))
        else:
            source = self._cast(name, self._fetch(name, held.dtype, form), dtype)
        return source._replace(info=info)  # the same bytes, however their axes are named

    def _cast(self, name: str, source: _Held, dtype: DType) -> _Held:
        if source.dtype is dtype:
            return source
        info = source.info._replace(dtype=dtype)
        return self._insert("Cast", name, [source], info, _cast_attrs(source.dtype, dtype))

    def _relay(self, name: str, source: _Held, info: TensorInfo, groups: int = 1) -> _Held:
        attrs = {"src_format": source.info.layout, "dst_format": info.layout, "groups": groups}
        return self._insert("TransData", name, [source], info, attrs, groups)

    def _insert(
        self,
        kind: str,
        value: str,
        inputs: list[_Held],
        info: TensorInfo,
        attrs: Mapping[str, Any],
        groups: int = 1,
    ) -> _Held:
        stem = "dynamic_const" if kind == "Const" else f"trans_{kind}"
        info = info._replace(origin=self._origin(value) if inputs else None)
        op = _reading(inputs, f"{stem}_{next(self.inserted)}", kind, attrs)
        step = Instruction(op._replace(outputs=(info,), originals=()), None, value, groups)
        return _Held(Port(self._append(step), 0), info)

    def _append(self, step: Instruction) -> str:
        name = step.op.name
        while name in self.names:
            name += "_"
        self.names.add(name)
        self.steps.append(step._replace(op=step.op._replace(name=name, id=len(self.steps))))
        return name

    def _dtype(self, name: str, precision: DType | None = None) -> DType:
        dtype = BY_NAME[self.trace[name].dtype.name]
        return precision if precision and dtype.kind == "float" else dtype

    def _info(self, name: str, dtype: DType, form: Arrangement, groups: int = 1) -> TensorInfo:
        shape: Shape = self.trace[name].shape
        if form in (_IMAGE, _FILTER) and len(shape) == 3:
            shape = (*shape[:2], 1, shape[2])  # a 1-D convolution is a 2-D one of height 1
        stored = layouts.design(*form, shape, dtype, groups).stored_shape
        if name in self.trace.dynamic:
            shape = stored = (-1,) * len(shape)
        return TensorInfo(dtype, form.layout, stored, self._origin(name), form.origin_layout, shape)

    def _origin(self, name: str) -> Port:
        if name in self.trace.inner:
            return Port(self.trace.inner[name].name, 0)
        return self.trace.model.producers.get(name, Port(self.trace.model.input_name(name), 0))


def _untiled(info: TensorInfo) -> TensorInfo:
    return info._replace(layout=info.origin_layout, shape=info.origin_shape)


def _reading(inputs: Sequence[_Held], name: str, kind: str, attrs: Mapping[str, Any]) -> Op:
    ports = tuple(held.port for held in inputs)
    infos = tuple(held.info._replace(origin=None) for held in inputs)
    return Op(name, kind, inputs=ports, input_infos=infos, attrs=attrs)


def _cast_attrs(source: DType, target: DType) -> dict[str, Any]:
    numbers = {"SrcT": source.ge_number, "DstT": target.ge_number, "dst_type": target.ge_number}
    return {**numbers, "truncate": False}
