"""Gates stored in another framework's order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lstmdoctor.cells import FRAMEWORKS, Cell
from lstmdoctor.errors import Unavailable
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import figure

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.orders import Trials
    from lstmdoctor.measure.weights import Weights

THRESHOLDS = {
    "odds": Threshold(8.0, "The log odds for the candidate lying in another slot than PyTorch's."),
    "saving": Threshold(
        0.3, "The share of the loss that another order must save; small leads come by chance."
    ),
    "lead": Threshold(3.5, "The paired z score that it must reach."),
}


def candidate_slot(module: Sequence[Weights], odds: float) -> int | None:
    """The slot that holds the candidate, where the weights make that clear."""
    evidence = sum(weights.candidate_evidence for weights in module)
    best, second = sorted(range(len(module[0].layer.cell.slices)), key=lambda slot: -evidence[slot])[:2]  # type: ignore[index]
    return best if evidence[best] - max(evidence[second], evidence[2] if best != 2 else -1e9) > odds else None  # type: ignore[index]


def _foreign(cell: Cell) -> dict[str, list[str]]:
    """The frameworks that use each order other than PyTorch's."""
    titles: dict[str, list[str]] = {}
    for framework in FRAMEWORKS.values():
        if (order := framework.orders.get(cell.kind, cell.letters)) != cell.letters:
            titles.setdefault(order, []).append(framework.title)
    return titles


def _offset(order: str) -> float:
    return max(f.forget_offset for f in FRAMEWORKS.values() if order in f.orders.values())


@Rule(
    "gate-order",
    "weights",
    "The gates are in another framework's order",
    means="PyTorch stores an LSTM's slices as i f g o; ONNX uses i o f g, TF1 i g f o, Caffe i f o g and "
    "textbook code f i g o. Keras and ONNX swap a GRU's first two. Weights that are copied across "
    "unchanged load without complaint and compute something else.",
    measured="From weights alone: flipping the sign of a unit flips only its candidate row, so the "
    "candidate slice cannot correlate with the gates, while they do correlate with each other. That finds "
    "the candidate's slot, which leaves ONNX and Caffe together and is blind to f i g o and to a GRU. With "
    "labels, each order is scored, and another must win by a large and significant margin.",
    fine="For a hand-written cell, which is right for its own code, and for Keras and ONNX files, which "
    "are converted.",
    fix="`lstmdoctor fix CHECKPOINT --out NEW` reorders the slices. No retraining is needed.",
    depth=10,
    thresholds=THRESHOLDS,
)
def gate_order(exam: Exam, limits: Limits) -> Iterator[Finding]:
    if exam.fresh:
        return
    settled = exam.ordered | exam.unordered
    undecided = None
    for kind in ("lstm", "gru"):
        modules = {n: m for n, m in exam.modules.items() if m[0].layer.cell.kind == kind and n not in settled}
        slots = {n: candidate_slot(m, limits["odds"]) if kind == "lstm" else None for n, m in modules.items()}
        groups = [list(modules)] + [[name] for name in modules] * (1 < len(modules) <= 3)
        findings: list[Finding] = []
        try:
            for group in groups if modules else []:
                findings = findings or _from_labels(exam, {name: slots[name] for name in group}, limits)
            vouched = bool(modules) and harm.verdict_on(exam.skill) == "yes"
        except Unavailable as reason:
            vouched, undecided = False, reason
        if not findings and not vouched:
            findings = [
                _from_weights(modules[name], slot) for name, slot in slots.items() if slot not in (None, 2)
            ]
        yield from findings
        undecided = None if findings else undecided
    if undecided:
        raise Unavailable(f"the weights show no foreign order, but ruling one out {_needs(undecided)}")


def _needs(reason: Unavailable) -> str:
    return "needs labelled data" if str(reason).startswith("needs") else f"was not possible: {reason}"


def _from_weights(module: list[Weights], slot: int | None) -> Finding:
    layer = module[0].layer
    orders = [order for order in _foreign(layer.cell) if order.index("g") == slot]
    scores = " ".join(f"{score:.1f}" for score in max((w.slice_scores for w in module), key=sum))
    proof = f"the candidate is in slot {(slot or 0) + 1}, not 3 (slice scores {scores})"
    return _finding(module, orders, orders[0] if len(orders) == 1 else None, proof, {})


def _from_labels(exam: Exam, slots: dict[str, int | None], limits: Limits) -> list[Finding]:
    known = {slot for slot in slots.values() if slot is not None}
    suspected = bool(known - {2})
    if exam.skill.gain > 0.98 and not suspected:
        return []
    cell = exam.modules[next(iter(slots))][0].layer.cell
    orders = [order for order in _foreign(cell) if known != {2} or order.index("g") == 2]
    trials = exam.order_trials(list(slots), [(o, offset) for o in orders for offset in {0.0, _offset(o)}])
    best = trials.others[0]
    assert best.reading is not None
    agrees = suspected and known == {best.reading[0].index("g")}
    saving, lead = (
        (limits["saving"] / 3, limits["lead"] / 2) if agrees else (limits["saving"], limits["lead"])
    )
    gained = best.skill.gain - trials.as_is.skill.gain
    if best.loss > (1 - saving) * trials.as_is.loss or best.lead_over(trials.as_is) < lead:
        return []
    if harm.verdict_on(best.skill) != "yes" or gained < (0 if agrees else 0.02):
        return []
    return [_labelled(exam.modules[name], trials, slots[name]) for name in slots]


def _labelled(module: list[Weights], trials: Trials, slot: int | None) -> Finding:
    best = trials.others[0]
    assert best.reading is not None
    order, offset = best.reading
    rivals = [t.reading[0] for t in trials.others if t.reading and best.lead_over(t) < 2]
    orders = list(dict.fromkeys([order, *(o for o in rivals if slot is None or o.index("g") == slot)]))
    now, then = trials.as_is.skill.measures[0], best.skill.measures[0]
    proof = f"read that way, {now.metric} goes from {figure(now.value)} to {figure(then.value)}"
    evidence = {
        "score": now.value,
        "score_reordered": then.value,
        "metric": now.metric,
        "forget_offset": offset,
    }
    evidence["scores"] = {
        t.reading[0]: t.skill.measures[0].value for t in reversed(trials.others) if t.reading
    }
    return _finding(module, orders, order if len(orders) == 1 else None, proof, evidence)


def _finding(
    module: list[Weights], orders: list[str], order: str | None, proof: str, evidence: dict
) -> Finding:
    layer = module[0].layer
    titles = _foreign(layer.cell)
    names = " or ".join(f"{'/'.join(titles[each])} ({' '.join(each)})" for each in orders)
    how = "" if order else " --from ORDER"
    return Finding(
        "error",
        layer.module or layer.name,
        f"the gates are in the order of {names or 'no known framework'}: {proof}",
        f"Reorder them:\nlstmdoctor fix CHECKPOINT --out NEW{' --data DATA' if evidence and order else how}",
        {"orders": orders, "order": order, "forget_offset": _offset(order) if order else 0.0} | evidence,
        retrain=False,
    )
