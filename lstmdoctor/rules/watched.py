"""What only `watch` can see. Some of it belongs under rules that otherwise judge a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmdoctor.errors import Unavailable
from lstmdoctor.results import Finding
from lstmdoctor.rules.registry import Limits, Rule, Threshold
from lstmdoctor.rules.wording import number

if TYPE_CHECKING:
    from lstmdoctor.measure.curves import Run

SWOLLEN = Threshold(20, "times the initial size; working models reach 12, and too high a rate gave 55–147")
PINNED = 0.9  # share of gate values within 0.01 of 0 or 1; broken models had 0.96 and more

LOWER_RATE = "Divide the learning rate by 10, and retrain."

# By the reason in the log: what to say, and the fix
UNCHANGED = {
    "not in the optimizer": (
        "missing from the optimizer",
        "Build the optimizer from model.parameters(), after the last change to the model. To freeze a layer "
        "on purpose, call requires_grad_(False) on it.",
    ),
    "no gradient": (
        "given no gradient",
        "Look for a detach() or no_grad() after the layer, a zero_grad() between backward() and step(), or "
        "sequences of one step.",
    ),
}


@Rule(
    id="stale-gradients",
    group="training",
    summary="Gradients are not zeroed between optimizer steps",
    means="`backward()` adds to `.grad`. Without `zero_grad()`, each step applies the sum of every earlier "
    "gradient, so the weights keep moving in directions that stopped being right long ago.",
    measured="On sampled steps, `watch` looks at a recurrent weight's `.grad` just before each backward pass "
    "adds to it. A step is stale if none of its backward passes started from zero.",
    fine="Deliberate accumulation, with several backward passes and then one step and one `zero_grad()`, is "
    "not reported.",
    fix="Call `optimizer.zero_grad()` once for each `optimizer.step()`.",
    depth=3,
    thresholds={"share": Threshold(0.4, "of sampled steps; zeroing on every second step gives a half")},
)
def stale_gradients(run: Run, limits: Limits) -> Iterator[Finding]:
    checks = [row for row in run.samples if "stale" in row]
    if not checks:
        raise Unavailable("no step after the first was sampled")
    stale = [row["step"] for row in checks if row["stale"]]
    if len(stale) > limits["share"] * len(checks):
        yield Finding(
            "error",
            "run",
            f"{len(stale)} of {len(checks)} sampled steps began with the previous step's gradients still in "
            f"place, the first being step {stale[0]:,}",
            "Zero the gradients once for each step.\noptimizer.zero_grad()  # before loss.backward()",
            {"share": len(stale) / len(checks), "first_step": stale[0]},
            retrain=True,
        )


def under_other_rules(run: Run, learned: bool) -> Iterator[Finding]:
    for step, event in run.sampled("non_finite")[:1]:
        if event["origin"] == "input":
            yield Finding(
                "warning" if learned else "error",
                "input",
                f"at step {step:,}, {event['where']} was given NaN or inf in feature {event['feature']}",
                "Remove or impute the missing values, and look for a division by 0 in the scaling.",
                {"step": step, "feature": event["feature"]},
                retrain=True,
                rule="non-finite-input",
            )
    for step, unchanged in run.sampled("unchanged")[-1:]:
        yield from _unchanged(step, unchanged, learned)
    yield from _saturated(run, learned)


def _unchanged(step: int, unchanged: dict[str, str], learned: bool) -> Iterator[Finding]:
    for reason, (told, fix) in UNCHANGED.items():
        if names := [name for name, why in unchanged.items() if why == reason]:
            listed = ", ".join(names[:2]) + f" and {len(names) - 2} more" * (len(names) > 2)
            yield Finding(
                "warning" if learned else "error",
                names[0].rpartition(".")[0] or "model",
                f"{told}, and unchanged after {step:,} steps: {listed}",
                fix,
                {"parameters": names, "reason": reason},
                retrain=True,
                rule="untrained-weights",
            )


def _saturated(run: Run, learned: bool) -> Iterator[Finding]:
    samples = run.sampled("layers")
    for name, last in samples[-1][1].items() if samples else ():
        pinned, growth = float(last.get("pinned", 0)), float(last["weight_growth"])
        works = learned and (growth < SWOLLEN.value or (run.accuracy and run.accuracy.end > 0.9))
        if pinned < PINNED or works:
            continue
        free = max(
            (at for at, layers in samples if layers.get(name, {}).get("pinned", 0) < PINNED), default=0
        )
        step = next((at for at, _ in samples if at > free), free)
        message = (
            f"{pinned:.0%} of gate values are within 0.01 of 0 or 1 (over {PINNED:.0%} since step {step:,})"
        )
        evidence: dict[str, float | None] = {"share": pinned, "weight_growth": growth}
        fix = "The weights have hardly grown, so look to the inputs: standardise them, and retrain."
        if growth > SWOLLEN.value / 4:
            message += f", and the recurrent weights are {number(growth)} times their initial size"
            fix, evidence["onset"] = LOWER_RATE, run.log.place(step, "step")
        yield Finding("error", name, message, fix, evidence, retrain=True, rule="saturated-gates")
