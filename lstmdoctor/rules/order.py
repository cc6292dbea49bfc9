"""Gates stored in another framework's order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lstmdoctor.cells import FRAMEWORKS, GRU, LSTM, Cell
from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.results import Finding
from lstmdoctor.rules import harm
from lstmdoctor.rules.candidate import candidate_odds, candidate_slots
from lstmdoctor.rules.draws import never_trained
from lstmdoctor.rules.fills import chrono_slot, filled_slots, is_jammed
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.scaling import RAW_SIZE
from lstmdoctor.rules.wording import figure

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam
    from lstmdoctor.measure.orders import Trial
    from lstmdoctor.measure.weights import Weights

# Log odds, by slot. A forget gate that learned little can pass for the candidate; an output gate seldom does.
_DOUBTS = np.array([0, 1.7, 0, 0.8])
THRESHOLDS = {
    "odds": Threshold(2.0, "Log odds against PyTorch's slot for the candidate."),
    "saving": Threshold(
        0.1, "The share of the loss that another order must save; small leads come by chance."
    ),
    "lead": Threshold(3.0, "The paired z score that it must reach."),
}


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
    "candidate slice cannot correlate with the gates, while they do correlate with each other. Other signs "
    "of that symmetry count too, as do a slice that SGD has moved alone and chrono initialisation's "
    "mirrored biases. This finds the candidate's slot, which leaves ONNX and Caffe together and is blind "
    "to f i g o and to a GRU. With labels, each order is scored, and another must win by a large and "
    "significant margin, and give a model that works.",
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
    for cell in (LSTM, GRU):
        modules = {n: m for n, m in exam.modules.items() if m[0].layer.cell == cell and n not in settled}
        if not modules:
            continue
        findings: list[Finding] = []
        least_odds = limits["odds"]
        try:
            for group in [list(modules)] + [[name] for name in modules] * (1 < len(modules) <= 3):
                findings = findings or _from_labels(exam, group, limits)
            # The labels favour no other order, so the weights need far more to accuse.
            least_odds = np.inf if harm.verdict_on(exam.skill) == "yes" or exam.own else 4 * least_odds
        except Unavailable as reason:
            undecided = reason
        if not findings and cell == LSTM:
            # Modules are seldom ported one by one, so one that is plainly in order vouches for the others.
            vouched = any(candidate_slots(module, 2 * limits["odds"]) == {2} for module in modules.values())
            least_odds = max(least_odds, 4 * limits["odds"] * vouched)
            findings = [f for module in modules.values() for f in _from_weights(module, least_odds)]
        yield from findings
        undecided = None if findings else undecided
    if undecided:
        why = "needs labelled data" if str(undecided).startswith("needs") else f"failed: {undecided}"
        raise Unavailable(f"the weights show no foreign order, but ruling one out {why}")


def _plausible(module: list[Weights], least_odds: float) -> list[str]:
    """The known orders that the weights allow. They say nothing of a GRU's."""
    cell = module[0].layer.cell
    orders = [cell.letters, *_foreign(cell)]
    if cell != LSTM:
        return orders
    odds = candidate_odds(module) - _DOUBTS
    best = max(odds[order.index("g")] for order in orders)
    return [order for order in orders if odds[order.index("g")] >= best - least_odds]


def _from_weights(module: list[Weights], least_odds: float) -> Iterator[Finding]:
    orders, filled = _plausible(module, least_odds), filled_slots(module)
    # A bias that was put on the candidate breaks the symmetry that the test rests on.
    misplaced = (
        filled[2] and max(np.ptp(w.slice_scores) for w in module) < 1 and not any(map(chrono_slot, module))
    )
    telling = max((w.slice_scores for w in module), key=np.ptp)
    # So do gates that were driven to one side, and then every slot correlates.
    tied = min(telling[order.index("g")] for order in orders) > max(3.5, telling[2])
    if LSTM.letters in orders or all(filled) or misplaced or tied:
        return
    slots = " or ".join(sorted({str(order.index("g") + 1) for order in orders}))
    scores = " ".join(f"{score:.1f}" for score in telling)
    proof = f"the candidate is in slot {slots}, not 3 (slice scores {scores})"
    if len(orders) > 1 and len(hinted := _by_forget_bias(module, orders)) == 1:
        proof += f"; the forget bias suggests {' '.join(hinted[0])}"
    yield _finding(module, orders, proof, {}, "")


def _by_forget_bias(module: list[Weights], orders: list[str]) -> list[str]:
    """The orders under which an initial fill of the biases lies on the gate that keeps the state."""
    cell, filled = module[0].layer.cell, filled_slots(module)
    keep = cell.letters[cell.slices.index(cell.keep_gate or "")]
    return [order for order in orders if filled[order.index(keep)]]


def _from_labels(exam: Exam, names: list[str], limits: Limits) -> list[Finding]:
    every = [weights for name in names for weights in exam.modules[name]]
    own_order = every[0].layer.cell.letters
    favoured = _plausible(every, limits["odds"])
    if not exam.skill.measures:
        raise Unavailable("needs targets that vary")
    if exam.skill.gain > 0.98 and own_order in favoured:
        return []
    # Behind random weights, any order can win by chance.
    if any(map(never_trained, exam.weights)) or optional(lambda: bool(exam.wiring.unregistered)):
        return []
    suspected = own_order not in favoured and not all(filled_slots(every))  # such a fill breaks the symmetry
    # A gate that is jammed shut or open does less harm in almost any other slot.
    jammed = any(map(is_jammed, every)) or any(each.pinned > 0.85 for each in exam.activity.values())
    first = next(iter(exam.activity.values()))
    if not suspected and (jammed or (first.pinned > 0.5 and first.input_size.max() > RAW_SIZE)):
        return []
    orders = [order for order in _plausible(every, 3 * limits["odds"]) if order != own_order]
    # A forget bias in PyTorch's slot shows that the gate is there, however another order may score.
    if not suspected and _by_forget_bias(every, [own_order]):
        orders = _by_forget_bias(every, orders)
    if not orders:
        return []
    readings = [(order, offset) for order in orders for offset in sorted({0.0, _offset(order)})]
    trials = exam.order_trials(names, readings, any_scale=not suspected)
    best, as_is = trials.others[0], trials.as_is
    assert best.reading is not None
    order, offset = best.reading
    as_framework = next((trial for trial in trials.others if trial.reading == (order, _offset(order))), best)
    offset = (
        offset if as_framework is best or best.lead_over(as_framework) > limits["lead"] else _offset(order)
    )
    agrees = (suspected and order in favoured) or _by_forget_bias(every, [own_order, order]) == [order]
    if not _wins(exam, best, as_is, limits, agrees):
        return []

    tied = list(dict.fromkeys(t.reading[0] for t in trials.others if t.reading and best.lead_over(t) < 2))
    tied = [order] if _by_forget_bias(every, tied) == [order] else tied
    now, then = as_is.skill.measures[0], best.skill.measures[0]
    proof = f"read as {' '.join(order)}, {now.metric} goes from {figure(now.value)} to {figure(then.value)}"
    scores = {t.reading[0]: t.skill.measures[0].value for t in reversed(trials.others) if t.reading}
    evidence = {"metric": now.metric, "score": now.value, "score_reordered": then.value, "scores": scores}
    evidence["forget_offset"] = offset
    # `fix` would examine the model anew, perhaps without its class, so it is told the answer where it can be.
    how = f" --from {'tf1' if offset else order}" if len(names) == len(exam.modules) else " --data DATA"
    how += " --model FILE:CLASS" * (exam.own and "--data" in how)
    return [_finding(exam.modules[name], tied, proof, evidence, how) for name in names]


def _wins(exam: Exam, best: Trial, as_is: Trial, limits: Limits, agrees: bool) -> bool:
    """Whether the labels favour another order. Less is asked where the weights agree with them."""
    assert best.reading is not None
    lead, before, after = best.lead_over(as_is), as_is.skill.gain, best.skill.gain
    least = limits["lead"] * (1 / 2 if agrees else 2 / 3 if best.loss < as_is.loss / 4 else 1)
    # Much of a noisy task's loss cannot be saved by anything, so there a stronger lead stands in for size.
    saving = limits["saving"] / (2 if lead > 3 * least else 1)
    if lead < least or best.loss > (1 - saving) * as_is.loss or harm.verdict_on(best.skill) != "yes":
        return False
    if agrees:
        return after >= before
    if after - before < min(0.05, (1 - before) / 2):
        return False
    # The true order gives a working model. A poor one that is made less poor needs twice the proof.
    untrained = optional(lambda: exam.untrained_fit) if after < 1 - harm.SHORTFALL else None
    if untrained is None or untrained.skill.gain < after + harm.SHORTFALL:
        return after > harm.LITTLE_GAIN or (lead > 2 * least and exam.problem.kind != "regression")
    unseen_in_weights = best.reading[0].find("g") in (-1, 2)
    return after > harm.LITTLE_GAIN and lead > 2 * least and unseen_in_weights


def _finding(
    module: list[Weights], orders: list[str], proof: str, evidence: dict[str, Any], how: str
) -> Finding:
    layer, order = module[0].layer, orders[0] if len(orders) == 1 else None
    titles = _foreign(layer.cell)
    names = " or ".join(f"{'/'.join(titles[each])} ({' '.join(each)})" for each in orders)
    how = how if order else " --from ORDER"
    return Finding(
        "error",
        layer.module or layer.name,
        f"the gates are in the order of {names}: {proof}",
        f"Reorder them; no retraining is needed:\nlstmdoctor fix CHECKPOINT --out NEW{how}",
        {"orders": orders, "order": order, "forget_offset": _offset(order) if order else 0.0} | evidence,
        retrain=False,
    )
