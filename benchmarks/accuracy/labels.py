"""Confirms or refuses each label, by measurements that owe nothing to the product."""

from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.accuracy.faults import FAULTS
from benchmarks.accuracy.network import Network
from benchmarks.accuracy.plan import Planned
from benchmarks.accuracy.prepare import IGNORED, Part
from benchmarks.accuracy.training import BATCH, answer

SIGNIFICANT = 2.5  # standard errors, of a paired difference
SKILL = 0.1  # a healthy model removes at least this share of the baseline's error
HARM = 0.25  # a fault hurts when it costs at least this share of the twin's lead over the baseline,
DROP = 0.1  # or this much accuracy or R²


@dataclass
class Performance:
    """`errors` and `trivial` are by held-out sequence, in units of the baseline's mean error."""

    metric: str
    score: float
    baseline: float
    errors: np.ndarray
    trivial: np.ndarray
    copies: bool

    @property
    def skilled(self) -> bool:
        return bool(self.errors.mean() <= 1 - SKILL) and exceeds(self.trivial, self.errors)

    def harm(self, twin: "Performance") -> float:
        return float((self.errors.mean() - twin.errors.mean()) / (1 - twin.errors.mean()))

    def hurt(self, twin: "Performance") -> bool:
        large = self.harm(twin) >= HARM or twin.score - self.score >= DROP
        return bool(large) and exceeds(self.errors, twin.errors)


def exceeds(errors: np.ndarray, others: np.ndarray) -> bool:
    difference = errors - others
    return bool(difference.mean() > SIGNIFICANT * difference.std() / np.sqrt(len(difference)))


@torch.no_grad()
def predict(network: Network, test: Part, unpadded: bool = False) -> np.ndarray:
    """Class ids or values; NaN where the model gives NaN, or cannot run."""
    network.eval()
    x, lengths = torch.from_numpy(test.x), torch.from_numpy(test.lengths)
    groups = torch.arange(len(x)).split(BATCH)
    if unpadded:
        groups = tuple(torch.where(lengths == length)[0] for length in lengths.unique())
    predicted = np.full(test.y.shape, np.nan)
    if network.config.enforce_sorted or network.config.length_shift:
        return predicted
    for rows in groups:
        length = int(lengths[rows[0]]) if unpadded else x.shape[1]
        batch = x[rows, -length:] if network.config.pad_side == "left" else x[rows, :length]
        torch.manual_seed(0)
        out = answer(network, batch, lengths[rows])
        value = out[..., 0]
        if test.classes:
            value = (
                value > 0.5 * (network.config.output == "sigmoid") if out.shape[-1] == 1 else out.argmax(-1)
            )
        predicted[rows.numpy()] = torch.where(out.isfinite().all(-1), value.double(), torch.nan)
    return predicted


def performance(predicted: np.ndarray, test: Part) -> Performance:
    """The baseline is the commonest class, or the better of the mean and the last value."""
    y, rows = test.y.astype(float), len(test.y)
    if test.classes:
        real = test.y != IGNORED
        counts = np.bincount(test.y[real])
        metric, weights = ("accuracy", real) if y.ndim > 1 else ("balanced accuracy", 1 / counts[test.y])
        wrong = [(guess != y) * weights / weights.sum() for guess in (predicted, counts.argmax())]
    else:
        guesses = [np.where(np.isfinite(predicted), predicted, y.mean()), y.mean(), test.last]
        metric, wrong = "R²", [(guess - y) ** 2 / y.var() / y.size for guess in guesses if guess is not None]
    own, *trivials = (errors.reshape(rows, -1).sum(1) for errors in wrong)
    trivial = min(trivials, key=np.sum)
    copies = test.last is not None and bool(np.mean((predicted - test.last) ** 2) < 0.05 * y.var())
    return Performance(
        metric, 1 - own.sum(), 1 - trivial.sum(), own / trivial.mean(), trivial / trivial.mean(), copies
    )


def padding_facts(network: Network, test: Part, own: Performance) -> dict[str, float | bool]:
    """What happens when each sequence is run without its padding."""
    padded, trimmed = predict(network, test), predict(network, test, unpadded=True)
    changed = np.abs(padded - trimmed) > (0 if test.classes else 0.05 * test.y.std())
    return {
        "changed_by_padding": float(changed.mean()),
        "fits_padding": exceeds(performance(trimmed, test).errors, own.errors),
    }


def refusal(
    case: Planned, own: Performance, twin: Performance | None, facts: dict[str, float | bool]
) -> str | None:
    """Why the label is not confirmed; None if it is."""
    proofs = {FAULTS[name].proof for name, _ in case.faults}
    if not proofs and not own.skilled:
        return "does not beat the baseline"
    if twin and case.must_not_hurt and twin.skilled and own.hurt(twin):
        return "meant to be healthy, but worse than its twin"
    if twin and proofs and not twin.skilled:
        return "its twin does not beat the baseline"
    if twin and "hurts" in proofs and not own.hurt(twin):
        return "does not hurt"
    if proofs == {"padding"} and not facts["changed_by_padding"]:
        return "padding changes no prediction"
    if "copies" in proofs and (exceeds(own.trivial, own.errors) or not own.copies):
        return "does not copy its last input"
    return None
