"""Does what the report says to a model that its fault hurts, and sees whether the model recovers."""

import re
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.accuracy import tables, zoo
from benchmarks.accuracy.config import Config
from benchmarks.accuracy.faults import Changes, filled
from benchmarks.accuracy.outcomes import outcome
from benchmarks.accuracy.plan import Planned
from benchmarks.accuracy.sight import CLASS
from lstmdoctor.errors import InputError
from lstmdoctor.options import Options
from lstmdoctor.repair import repair

ROUNDS = 3  # of diagnosing, and following the first finding's fix

# Every entry whose pattern occurs in "rule: fix" is applied, and nothing else is changed.
# Where the fix says to lower or raise something and gives no factor, the factor is 10; longer means 3 times.
STEPS: dict[str, Changes | Callable[..., Changes]] = {
    r"lower the learning rate": lambda c: {"rate": c.rate / 10},
    r"divide (?:it|the (?:learning )?rate) by (\d+)": lambda c, factor: {"rate": c.rate / factor},
    r"train for longer": lambda c: {"steps": 3 * c.steps},
    r"raise the learning rate": lambda c: {"rate": c.rate * 10},
    r"rate to 0\.001 or more|not far below 0\.001": lambda c: {
        "rate": max(c.rate, 0.01 if c.optimizer == "sgd" else 0.001)
    },
    r"clip_grad_norm|clip the gradient": {"clip": 1.0},
    r"any weight decay": lambda c: {"decay": c.decay / 10},
    r"turn off (?:the|any) weight decay": {"decay": 0.0},
    r"orthogonally": {"recurrent_init": "orthogonal"},
    r"time scales up to the sequence length": {"chrono": True},
    r"standardise (each feature|the input|them)|scale the data as in training": {
        "standardise": True,
        "test_gain": 1.0,
    },
    r"standardise the targets": {"standardise_target": True},
    r"fill the missing values": {"train_gaps": 0.0, "test_gaps": 0.0},
    # The finite checkpoint is fully trained, so a lower rate has no steps left to act on.
    r"go back to a finite checkpoint": lambda c: {"poison": None, "rate": c.rate} if c.poison else {},
    r"widen the state": lambda c: {"hidden": 4 * c.hidden},
    r"remove a relu": {"head": "linear"},
    r"labels line up|inputs carry the target|after its window": {"shuffled": 0.0, "off_by_one": False},
    r"predict the change": {"predicts_change": True},
    r"train on sequences as long": lambda c: {"window": c.test_window or c.window},
    r"as many as in training": {"test_window": None},
    r"the optimizer has its parameters": {"frozen": None},
    r"the batch comes first|leave the sorting to": {"batching": "batch-first"},
    r"swap axes with permute": {"batching": "permuted"},
    r"let pytorch sort": {"enforce_sorted": False},
    r"h_n\[-[12]\]": {"readout": "final"},
    r"pack the sequences": {"packed": True, "pad_side": "right"},
    r"read the final state": {"readout": "final"},
    r"read the last position": {"readout": "position"},
    r"padded-readout: .*mask": {"masked": True},
    r"pack-lengths: .*clamp": {"length_shift": 0},
    r"training=self\.training": {"always_dropout": 0.0},
    r"ModuleList": {"unregistered": False},
    r"^(random|carried)-state": {"state": "zero"},
    r"^double-softmax": {"output": "logits"},
    r"^single-step": {"flatten": False},
    r"^(misplaced|partial)-forget-bias": filled(1, 1) | {"fill_in": "bias_ih", "zero_biases": True},
}


@dataclass
class Treatment:
    case: zoo.Case
    rules: list[str]  # whose fixes were followed, in order
    score: float
    result: str


def following(text: str, config: Config) -> Config:
    changes: Changes = {}
    for pattern, step in STEPS.items():
        if match := re.search(pattern, text, re.IGNORECASE | re.DOTALL):
            figures = [int(group) for group in match.groups() if group and group.isdecimal()]
            changes |= step(config, *figures) if callable(step) else step
    return config.but(**changes)


def reordered(case: zoo.Case, fix: str, folder: Path) -> zoo.Case:
    """Runs `lstmdoctor fix`. Where the fix asks for the weights' origin, the user is taken to know it."""
    shutil.copytree(case.folder, folder, ignore=shutil.ignore_patterns(case.checkpoint.name))
    fixed, given = replace(case, folder=folder), re.search(r"--from (\w+)", fix)
    source = given and (case.config.order if given[1] == "ORDER" else given[1])
    repair(
        case.checkpoint, fixed.checkpoint, Options(device="cpu"), source, data=None if source else case.data
    )
    return fixed


def follow(case: zoo.Case) -> Treatment:
    goal = zoo.Case.read(case.folder.with_name(str(case.twin))).performance()
    now, score = case, case.score
    rules: list[str] = []
    with TemporaryDirectory() as folder:
        for name in map(str, range(ROUNDS)):
            findings = outcome(now, CLASS).findings
            if not findings:
                return Treatment(case, rules, score, "still hurt, and nothing is reported")
            rule, fix = findings[0].rule, findings[0].fix
            rules.append(rule)
            if rule == "gate-order":
                try:
                    now = reordered(now, fix, Path(folder, name))
                except InputError as error:
                    return Treatment(case, rules, score, f"fix refused: {error}")
            elif (config := following(f"{rule}: {fix}", now.config)) != now.config:
                now = zoo.train_case(Planned(name, config), Path(folder))
            else:
                return Treatment(case, rules, score, f"this changes nothing: {fix.splitlines()[0]}")
            own = now.performance()
            score = own.score
            if own.skilled and not own.hurt(goal):
                return Treatment(case, rules, score, "recovered")
    return Treatment(case, rules, score, "still hurt")


def summary(treatments: list[Treatment]) -> str:
    def row(title: str, group: list[Treatment]) -> list[str]:
        rounds = [len(t.rules) if t.result == "recovered" else ROUNDS + 1 for t in group]
        return [title, *(tables.share(n <= most for n in rounds) for most in (1, ROUNDS))]

    def root(treatment: Treatment) -> str:
        return treatment.case.faults[0]["roots"][0]

    rows = [row(rule, [t for t in treatments if root(t) == rule]) for rule in Counter(map(root, treatments))]
    header = ("Planted", "Recovered by the first fix", f"Within {ROUNDS} fixes")
    failures = (
        f"- `{t.case.name}` ({tables.describe(t.case)}) → {', '.join(t.rules) or 'no fix'} → "
        f"{t.score:.3f}, {t.result}"
        for t in treatments
        if t.result != "recovered"
    )
    return "\n".join((tables.table("Advice", header, [*rows, row("All", treatments)]), *failures))
