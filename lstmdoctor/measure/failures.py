"""Turns an exception in the user's forward() into its cause and its fix."""

import re
import traceback

from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.load.user_code import describe

PACKING = {
    "unsorted": "sorted in decreasing order",
    "zero": "Length of all samples has to be greater than 0",
    "device": "'lengths' argument should be a 1D CPU int64",
    "count": r"Expected `len\(lengths\)` to be equal to batch_size",
}
WRONG_DEVICE = re.compile(r"CUDA|cuda|NVIDIA|\bmps\b|MPS|same device")
FIXES = {
    r"Expected (\d+), got (\d+)": r"the layer takes \1 features per step and got \2",
    r"Expected hidden\S* size": "the initial state must be (layers × directions, batch, hidden) even with "
    "batch_first=True; pass no state to get zeros, and check that the layer has batch_first=True",
    r"hx and cx should|hx should also be": "the input and the initial state disagree on having a batch axis; "
    "give the input three axes, as in x.unsqueeze(-1)",
    r"must be Tensor, not tuple|'tuple' object has no attribute|tuple indices must": "a recurrent layer "
    "returns (output, state), so unpack it, outside any nn.Sequential: out, _ = self.lstm(x)",
    r"not PackedSequence|'PackedSequence' object": "unpack the layer's output first: "
    "out, _ = pad_packed_sequence(out, batch_first=True)",
    r"view size is not compatible": "use .reshape(...) in place of .view(...)",
    r"mat1 and mat2 shapes cannot be multiplied \(\d+x(\d+) and (\d+)x": r"a linear layer that takes \2 "
    r"features got \1; a bidirectional layer gives 2 × hidden_size, and a flattened one needs the same "
    "number of steps as in training",
    r"index out of range in self": "a token id lies outside the embedding; encode the data with the "
    "vocabulary used in training",
}


class PackingFailed(Unavailable):
    """Packing refused its lengths. The pack-lengths rule reports it, and the other rules are skipped."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__("forward() fails while packing (see pack-lengths)")
        self.cause, self.detail = cause, detail


class Misshapen(Exception):
    """forward() ran, but what it returned is not one result for each sequence."""


def packing_cause(error: BaseException) -> str | None:
    for cause, pattern in PACKING.items():
        if re.search(pattern, str(error)):
            return cause
    # Packing accepts lengths beyond the last step, and the layer then trips over the rows that are missing.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        rows, sizes = frame.f_locals.get("input"), frame.f_locals.get("batch_sizes")
        if (
            frame.f_globals.get("__name__") == "torch.nn.modules.rnn"
            and rows is not None
            and sizes is not None
        ):
            return "beyond" if len(rows) < sizes.sum() else None
    return None


def explained(error: BaseException, shape: tuple[int, ...]) -> Exception:
    """`shape` is that of one sequence."""
    if isinstance(error, InputError):
        return error
    if cause := packing_cause(error):
        return PackingFailed(cause, describe(error))
    given = f"a batch of shape ({', '.join(map(str, ('N', *shape)))})"
    advice = "if the model is called in a special way, use examine(model, data, forward=lambda model, x: ...)"
    if isinstance(error, Misshapen):
        return InputError(f"for {given}, forward() {error}\nFix: {advice}")
    for pattern, fix in FIXES.items():
        if match := re.search(pattern, str(error)):
            advice = match.expand(fix)
            break
    return InputError(f"forward() failed on {given}: {describe(error)}\nFix: {advice}")
