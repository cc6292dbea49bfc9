"""Made-up diagnoses of any size, for what trained samples cannot cover."""

import numpy as np

from lstmdoctor.cells import CELLS
from lstmdoctor.results import (
    Curve,
    Diagnosis,
    Exhibits,
    Finding,
    GateSummary,
    LagProfile,
    LayerSummary,
    Predictions,
    Score,
    SequenceView,
)


def finding(rule="saturated-gates", severity="error", where="lstm.l0", message="it is so", **rest):
    return Finding(severity, where, message, rest.pop("fix", "Change it."), rule=rule, **rest)


def diagnosis(source="model.pt", *findings, **rest):
    verdict = "sick" if any(f.severity != "note" for f in findings) else "healthy"
    return Diagnosis(source, verdict, "LSTM 1×8", verdict.capitalize(), list(findings), **rest)


def score(value, stderr=0.01, metric="accuracy"):
    return Score(metric, value, stderr, 0.15, "always answering class 3", 370, "yes")


def measured(*findings, units=8, steps=12, cell="lstm", name="lstm.l0", vocabulary=None):
    """One layer, with everything that any picture needs."""
    random = np.random.default_rng(0)
    slices = CELLS[cell].slices
    waves = np.sin(np.arange(steps)[:, None] * random.uniform(0, 40 / steps, units)).astype(np.float32)
    traces = {key: 1 / (1 + np.exp(-3 * waves * (-1) ** index - 1)) for index, key in enumerate(slices)}
    gates = {
        key: GateSummary(0.5, 0.2, 0.1, 0.1, 0, (g < 0.1).mean(0), (g > 0.9).mean(0), g.mean(1), g.std(1))
        for key, g in traces.items()
    }
    traces |= {"hidden": waves, "cell": 3 * waves} if cell == "lstm" else {"hidden": waves}
    fading = 0.8 ** np.arange(steps)
    layer = LayerSummary(
        name,
        cell,
        input_size=3,
        hidden_size=units,
        parameters=4 * units * (units + 5),
        bias={key: random.normal(0, 0.1, units) for key in slices},
        spectral_norm=dict.fromkeys(slices, 1.2),
        weight_growth=2.0,
        slice_scores={key: 7.8 if index < len(slices) - 1 else 0.3 for index, key in enumerate(slices)},
        gates=gates,
        hidden_norm=np.abs(waves).mean(1),
        cell_norm=3 * np.abs(waves).mean(1) if cell == "lstm" else None,
        time_scales=random.lognormal(1, 1, units) if cell != "rnn" else None,
        lag=LagProfile(fading, fading**0.5 if cell == "lstm" else None, fading**2 if cell != "rnn" else None),
    )
    inputs = random.integers(len(vocabulary), size=steps) if vocabulary else random.normal(size=(steps, 3))
    targets, kept = random.integers(5, size=50), np.unique(np.geomspace(1, steps, 6).round())
    exhibits = Exhibits(
        SequenceView(0, inputs, {name: traces}, vocabulary),
        Predictions(True, np.sort(targets), targets, np.full(50, 3)),
        context=Curve(kept, 1 - 0.8 / kept),
        drift=Curve(np.arange(steps), 1 - fading),
        feature_mean=np.array([0, 1013.0, 0.2]),
        feature_std=np.array([1, 298.0, 0]),
    )
    return diagnosis("model.pt", *findings, layers=[layer], score=score(0.9), exhibits=exhibits)
