"""Cell kinds and the frameworks' gate orders, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cell:
    kind: str
    slices: tuple[str, ...]  # row blocks of the weights, in PyTorch's order
    letters: str  # the same, as written in a gate order
    keep_gate: str | None  # the gate that holds on to the old state

    @property
    def gates(self) -> tuple[str, ...]:
        """The slices that pass through a sigmoid."""
        return tuple(name for name in self.slices if name != "candidate")


LSTM = Cell("lstm", ("input", "forget", "candidate", "output"), "ifgo", "forget")
GRU = Cell("gru", ("reset", "update", "candidate"), "rzn", "update")
RNN = Cell("rnn", ("candidate",), "h", None)
CELLS = {cell.kind: cell for cell in (LSTM, GRU, RNN)}


@dataclass(frozen=True)
class Framework:
    title: str
    orders: dict[str, str]  # by cell kind
    forget_offset: float = 0.0  # added to the LSTM's forget gate at run time, and not stored


FRAMEWORKS = {
    "pytorch": Framework("PyTorch", {"lstm": "ifgo", "gru": "rzn"}),
    "keras": Framework("Keras", {"lstm": "ifgo", "gru": "zrn"}),
    "onnx": Framework("ONNX", {"lstm": "iofg", "gru": "zrn"}),
    "tf1": Framework("TF1", {"lstm": "igfo"}, forget_offset=1.0),
    "caffe": Framework("Caffe", {"lstm": "ifog"}),
    "textbook": Framework("textbook code", {"lstm": "figo"}),
}


def slots_in(order: str, cell: Cell) -> list[int]:
    """For each of PyTorch's slices, the slot that holds it in weights stored in `order`."""
    return [order.index(letter) for letter in cell.letters]
