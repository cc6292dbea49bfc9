"""Parses a pickle into containers and inert records. Nothing that it names is imported or called."""

import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, ClassVar, NoReturn

from lstmdoctor.errors import InputError
from lstmdoctor.load.formats.limits import check_nesting

MAX_TUPLE_ITEMS = 2**25
STORAGE = "stored tensor data"


class NotSaveable(Exception):
    """A record is only the trace of an object, and cannot take its place in a file."""


@dataclass(eq=False, repr=False)
class Record:
    """What a pickle says of one class, function or object."""

    kind: str  # "torch.nn.modules.rnn.LSTM"
    args: tuple[Any, ...] | None = None  # None for the class or function itself
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)  # of a dict's subclass
    elements: list[Any] = field(default_factory=list)  # of a list's subclass

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    def __reduce__(self) -> NoReturn:
        raise NotSaveable(self.kind)

    def __call__(self, *args: Any) -> "Record":
        return Record(self.kind, args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)

    @property
    def name(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def attributes(self) -> dict[Any, Any]:
        return self.state if isinstance(self.state, dict) else {}


def _weighed(build_tuple: Callable[[Any], None]) -> Callable[[Any], None]:
    """Hashing a tuple recurses in C with no guard, so its depth and size are bounded as it is built."""

    def build(self: "_Parser") -> None:
        build_tuple(self)
        built = self.stack[-1]
        if inner := [self.nested.get(id(item), (1, len(item))) for item in built if type(item) is tuple]:
            depth, size = 1 + max(one[0] for one in inner), len(built) + sum(one[1] for one in inner)
            check_nesting(depth, self.path)
            if size > MAX_TUPLE_ITEMS:
                raise InputError(f"{self.path} holds a tuple of more than {MAX_TUPLE_ITEMS:,} items")
            self.nested[id(built)] = depth, size, built  # holding it keeps its id from being reused

    return build


class _Parser(pickle._Unpickler):
    """The Python unpickler, as the C one sizes its memo from an index in the file."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes], path: Path, storages: list[Any]) -> None:
        super().__init__(stream, encoding="latin1")  # Python 2 wrote array data as text
        self.path, self.storages = path, storages
        self.nested: dict[int, tuple[Any, ...]] = {}

    def find_class(self, module: str, name: str) -> Record:
        return Record(f"{'builtins' if module == '__builtin__' else module}.{name}")

    def persistent_load(self, key: Any) -> Record:
        self.storages.append(key)
        return Record(STORAGE, tuple(key))

    def _new_with_keywords(self) -> None:
        self.stack.pop()
        self.dispatch[pickle.REDUCE[0]](self)

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))  # not sized before it is read

    dispatch[pickle.NEWOBJ[0]] = dispatch[pickle.REDUCE[0]]
    dispatch[pickle.NEWOBJ_EX[0]] = _new_with_keywords
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    for _code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3):
        dispatch[_code[0]] = _weighed(dispatch[_code[0]])
    for _code in (pickle.EXT1, pickle.EXT2, pickle.EXT4):  # these can reach real objects past find_class
        del dispatch[_code[0]]


def parse(stream: IO[bytes], path: Path, storages: list[Any] | None = None) -> Any:
    """The next pickle in the stream. Its references to tensor data are added to `storages`."""
    return _Parser(stream, path, [] if storages is None else storages).load()
