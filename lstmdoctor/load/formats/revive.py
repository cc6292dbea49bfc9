"""Turns the records of tensors, arrays and plain containers into values. All other records stay inert."""

import collections
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.load.formats.limits import check_nesting
from lstmdoctor.load.formats.unpickle import STORAGE, Record

QUANTIZED = "torch._utils._rebuild_qtensor"  # stays a record, whose state is the tensor in float32
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
STORAGE_DTYPES = {
    "DoubleStorage": torch.float64, "FloatStorage": torch.float32, "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16, "LongStorage": torch.int64, "IntStorage": torch.int32,
    "ShortStorage": torch.int16, "CharStorage": torch.int8, "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool, "ComplexFloatStorage": torch.complex64, "UntypedStorage": torch.uint8,
    "ComplexDoubleStorage": torch.complex128, "QInt8Storage": torch.int8, "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32, "QUInt4x2Storage": torch.uint8, "QUInt2x4Storage": torch.uint8,
}  # fmt: skip
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (list, dict, int, float, set, str)}
_ATOMS = {str, int, float, bool, bytes, type(None)}


class Reviver:
    def __init__(self, path: Path, storage: Callable[[str], Tensor], nested: Callable[[bytes], Any]) -> None:
        """`storage` gives the bytes stored under a key, and `nested` reads a torch file inside this one."""
        self.path, self.storage, self.nested = path, storage, nested
        self.done: dict[int, tuple[Any, Any]] = {}  # by id: the result, and the original to keep that id

    def revive(self, item: Any, depth: int = 0) -> Any:
        if type(item) in _ATOMS:
            return item
        if id(item) not in self.done:
            check_nesting(depth, self.path)
            self.done[id(item)] = self._build(item, depth + 1), item
        return self.done[id(item)][0]

    def _build(self, item: Any, depth: int) -> Any:
        if isinstance(item, Record):
            self.done[id(item)] = item, item  # what a cycle back to it finds
            item.args = None if item.args is None else tuple([self.revive(arg, depth) for arg in item.args])
            item.state = self.revive(item.state, depth)
            item.entries = self._build(item.entries, depth) if item.entries else {}
            item.elements = self._build(item.elements, depth) if item.elements else []
            return DTYPES.get(item.kind, item) if item.args is None else self._value(item, item.args)
        if isinstance(item, dict):
            entries: dict[Any, Any] = {}
            self.done[id(item)] = entries, item
            entries.update([(self.revive(k, depth), self.revive(v, depth)) for k, v in item.items()])
            return entries
        if isinstance(item, list):
            elements: list[Any] = []
            self.done[id(item)] = elements, item
            elements.extend([self.revive(element, depth) for element in item])
            return elements
        if isinstance(item, tuple | set | frozenset):
            return type(item)([self.revive(element, depth) for element in item])
        return bytes(memoryview(item))

    def _value(self, record: Record, args: tuple[Any, ...]) -> Any:
        library = record.kind.partition(".")[0]
        if record.kind == STORAGE:
            return self._storage(*args) if args[0] == "storage" else args[1]  # else a class with its source
        if record.kind == "torch.storage._load_from_bytes":
            return self.nested(args[0])
        if library == "torch":
            return _torch_value(record, args)
        if library == "numpy":
            return _numpy_value(record, args)
        return _plain_value(record, args)

    def _storage(self, _: str, kind: Record, key: str, _device: str, count: int, view: Any = None) -> Tensor:
        raw, dtype = self.storage(key), STORAGE_DTYPES[kind.name]
        if len(raw) < count * dtype.itemsize:
            raise EOFError
        values = raw[: count * dtype.itemsize].view(dtype)
        return values if view is None else values[view[1] : view[1] + view[2]]


def _torch_value(record: Record, args: tuple[Any, ...]) -> Any:
    match record.name, args:
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (Tensor() as values, offset, size, stride, *_):
            return _view(values, offset, size, stride)
        case "_rebuild_tensor_v3", (Tensor() as raw, offset, size, stride, _, _, torch.dtype() as dtype, *_):
            return _view(raw.view(dtype), offset, size, stride)
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", (Tensor() as tensor, trained, *_):
            return torch.nn.Parameter(tensor, requires_grad=bool(trained))
        case "_rebuild_from_type_v2", (Record() as builder, _, tuple() as inner, _):
            return _torch_value(builder(*inner), inner)
        case "_rebuild_device_tensor_from_numpy", (np.ndarray() as array, *_):  # saved on MPS or XLA
            return torch.from_numpy(array)
        case "_rebuild_device_tensor_from_cpu_tensor", (Tensor() as tensor, *_):
            return tensor
        case "_rebuild_qtensor", (Tensor() as values, offset, size, stride, (_, scale, zero, *axis), *_):
            if values.numel() >= np.prod(size, dtype=float):  # not so with four-bit values
                shape = [-1 if [dimension] == axis else 1 for dimension in range(len(size))]
                scale, zero = (torch.as_tensor(part).float().reshape(shape) for part in (scale, zero))
                record.state = (_view(values, offset, size, stride).float() - zero) * scale
        case "Size", (tuple() as size,):
            return torch.Size(size)
        case "device", (str() as kind, *index):
            return torch.device(kind, *index) if kind in ("cpu", "cuda", "mps") else record
        case "TorchVersion", (str() as version,):
            return version
        case "restore_type_tag" | "build_intlist" | "build_tensorlist" | "build_doublelist", (value, *_):
            return value  # TorchScript's typed containers
    return record


def _view(values: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    reach = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    if 0 not in size and reach >= values.numel():
        raise ValueError("a tensor reaches beyond its data")
    return values.as_strided(size, stride, values.storage_offset() + offset)


def _numpy_value(record: Record, args: tuple[Any, ...]) -> Any:
    match record.name, args, record.state:
        case "dtype", (str() as code, *_), (_, str() as byte_order, *_) if code[0] in "biufcUSO":
            return np.dtype(code if code[0] == "O" else byte_order + code)
        case "scalar", (np.dtype() as dtype, bytes() | str() as data), _:
            return _array(data, dtype, (), "C")[()] if dtype.itemsize else dtype.type()
        case "_reconstruct", _, (_, tuple() as shape, np.dtype() as dtype, fortran, data):
            return _array(data, dtype, shape, "F" if fortran else "C")
        case "_frombuffer", (data, np.dtype() as dtype, tuple() as shape, "C" | "F" as order), _:
            return _array(data, dtype, shape, order)
    return record


def _array(data: Any, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if dtype.hasobject:
        return np.fromiter(data, dtype=object).reshape(shape)
    flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)
    return flat.astype(dtype.newbyteorder("=")).reshape(shape, order=order)


def _plain_value(record: Record, args: tuple[Any, ...]) -> Any:
    match record.kind, args:
        case "collections.OrderedDict", _:
            ordered = collections.OrderedDict([*(args[0] if args else ()), *record.entries.items()])
            if "_metadata" in record.attributes:  # the module versions that load_state_dict reads
                vars(ordered)["_metadata"] = record.attributes["_metadata"]
            return ordered
        case "collections.defaultdict", ():
            return collections.defaultdict(None, record.entries)
        case "collections.defaultdict", (Record(kind=factory),) if factory in _FACTORIES:
            return collections.defaultdict(_FACTORIES[factory], record.entries)
        case "collections.Counter", (dict() as counts,):
            return collections.Counter(counts)
        case "collections.deque", _:
            return collections.deque(record.elements, *args[1:])
        case "builtins.set", (list() as elements,):
            return set(elements)
        case "builtins.bytes", ():
            return b""
        case "_codecs.encode", (str() as text, "latin1"):
            return text.encode("latin1")
        case "argparse.Namespace", ():
            namespace = Namespace()
            vars(namespace).update(record.attributes)
            return namespace
        case "pathlib.PosixPath" | "pathlib._local.PosixPath", _:
            return Path(*args)
        case "copyreg._reconstructor" | "copy_reg._reconstructor", (Record(kind=kind), *_):
            record.kind = kind  # how protocols 0 and 1 spell an object
            return _plain_value(record, ())
    return record
