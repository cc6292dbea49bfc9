"""The JSON report, the same for every command."""

import json
import math
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from lstmdoctor.results import Diagnosis, LayerSummary, Unexamined

SCHEMA = 1
_AS_IS = ("name", "cell", "input_size", "hidden_size", "parameters", "weight_growth", "pinned", "time_scales")


def to_json(results: Sequence[Diagnosis | Unexamined]) -> str:
    others = [result for result in results if isinstance(result, Unexamined)]
    document = {
        "schema": SCHEMA,
        "reports": [to_dict(result) for result in results if isinstance(result, Diagnosis)],
        "errors": [{"source": each.source, "reason": each.reason} for each in others if not each.passed_over],
        "passed_over": [
            {"source": each.source, "reason": each.reason} for each in others if each.passed_over
        ],
    }
    return json.dumps(document, indent=2, allow_nan=False)


def to_dict(diagnosis: Diagnosis) -> dict[str, Any]:
    fields = {name: value for name, value in vars(diagnosis).items() if name not in ("exhibits", "details")}
    fields["findings"] = [{k: v for k, v in vars(f).items() if k != "explains"} for f in diagnosis.findings]
    return _strict(fields | {"layers": [_layer(layer) for layer in diagnosis.layers]} | diagnosis.details)


def _layer(layer: LayerSummary) -> dict[str, Any]:
    """Figures by slice. Values by unit and by step are for `gate_stats` and `--export`."""
    gates: dict[str, dict[str, Any]] = {}
    for name, norm in layer.spectral_norm.items():
        gates[name] = {"spectral_norm": norm, "slice_score": layer.slice_scores[name]}
        if layer.bias:
            gates[name] |= {"bias": layer.bias[name].mean(), "bias_std": layer.bias[name].std()}
        if name in layer.gates:
            gates[name] |= {
                key: value for key, value in vars(layer.gates[name]).items() if isinstance(value, float)
            }
    fields = {name: getattr(layer, name) for name in _AS_IS} | {"gates": gates}
    if layer.lag is not None:
        lags = [0, *(2**power for power in range((len(layer.lag.hidden) - 1).bit_length()))]
        fields["gradient_by_lag"] = {"lags": lags} | {
            k: v[lags] for k, v in vars(layer.lag).items() if v is not None
        }
    return fields


def _strict(value: Any) -> Any:
    if is_dataclass(value):
        value = vars(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
