"""Works out the gate order of a hand-written cell, which is right for its own code whatever it is."""

from dataclasses import replace
from itertools import permutations

from lstmdoctor.cells import FRAMEWORKS
from lstmdoctor.errors import optional
from lstmdoctor.load.records import Checkpoint
from lstmdoctor.measure.exam import Exam
from lstmdoctor.rules import harm
from lstmdoctor.rules.candidate import candidate_slots
from lstmdoctor.rules.order import THRESHOLDS


def put_in_order(checkpoint: Checkpoint, exam: Exam) -> tuple[Checkpoint, list[str]]:
    """The checkpoint in PyTorch's order as far as the evidence goes, and a note on that evidence."""
    names = sorted(exam.unordered)
    weights = [each for each in exam.weights if each.layer.module in names]
    cell, listed = weights[0].layer.cell, ", ".join(name or "the model" for name in names)
    if len(cell.slices) == 1 or any(each.layer.cell != cell for each in weights):
        return replace(checkpoint, unknown_order=set() if len(cell.slices) == 1 else set(names)), []
    slots = candidate_slots(weights, THRESHOLDS["odds"].value)
    slot = min(slots) if len(slots) == 1 else None
    letter = cell.letters[cell.slices.index("candidate")]
    common = [
        framework.orders[cell.kind] for framework in FRAMEWORKS.values() if cell.kind in framework.orders
    ]
    orders = dict.fromkeys(
        [*sorted(common, key=lambda o: o != "ifog"), *map("".join, permutations(cell.letters))]
    )
    possible = [order for order in orders if order.index(letter) in slots]

    trials = optional(lambda: exam.order_trials(names, [(order, 0.0) for order in possible]).others)
    if trials and trials[0].reading and harm.verdict_on(trials[0].skill) == "yes":
        order, known = trials[0].reading[0], True
        note = f"{listed} is hand-written; its gates are in the order {' '.join(order)}, which scores best"
    else:
        order, known = possible[0] if slot is not None else cell.letters, False
        found = "" if slot is None else f" beyond the candidate being in slot {slot + 1}"
        note = (
            f"{listed} is hand-written, and its gate order is not known{found}; shown as {' '.join(order)} "
            "(labelled data can settle it)"
        )

    tensors = dict(checkpoint.tensors)
    for layer in (each.layer for each in weights):
        for part, tensor in layer.read_as(order).tensors.items():
            key = f"{layer.module}.{part}".lstrip(".")
            tensors[
                key if f"{layer.module}.weight_hh".lstrip(".") in tensors else f"{key}_{layer.suffix}"
            ] = tensor
    return replace(checkpoint, tensors=tensors, unknown_order=set() if known else set(names)), [note]
