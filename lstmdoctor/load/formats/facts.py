"""What a torch file records beside its weights."""

import re
from collections import defaultdict
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

from lstmdoctor.load.formats.state import Weights, is_module, join, members, title_of, walk
from lstmdoctor.load.formats.unpickle import Record
from lstmdoctor.load.records import Checkpoint, Scaler
from lstmdoctor.options import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "ReLU": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "GELU": "gelu", "ELU": "elu", "SiLU": "silu",
    "LeakyReLU": "leaky-relu", "Linear": "none",
}  # fmt: skip
_PASSIVE = re.compile(r"Dropout|Norm|Identity")
_INPUT_WORDS = {"x", "input", "inputs", "feature", "features", "feat", "feats"}
_TARGET_WORDS = {"y", "target", "targets", "label", "labels", "output", "outputs", "out"}
_NEUTRAL_WORDS = re.compile(
    r"data|train(ing)?|scal(e|er|ers|ing)|norm.*|stat.*|config|cfg|meta(data)?|params|preprocess.*|hyper|parameters|hparams|args|vals?|values?"
)
_STATISTICS = {
    "mean": "mean", "means": "mean", "mu": "mean", "center": "mean", "std": "std", "stds": "std",
    "sigma": "std", "sd": "std", "scale": "scale", "min": "min", "mins": "min", "max": "max", "maxs": "max",
}  # fmt: skip
_COLUMNS = re.compile(r"(feature|input|x)_?(names|cols|columns)|features|columns")
_VOCABULARY = re.compile(r"vocab|stoi|itos|char|word|token|sym|alphabet|w2i|c2i|i2w|i2c")
_NOT_VOCABULARY = re.compile(r"label|tag|class|count|freq|stop|special|tgt|trg|target")
_METRIC = re.compile(
    r"loss|(?<![a-z])(acc|accs|accuracy|accuracies|mse|rmse|mae|ppl|perplexity|f1|auc)(?![a-z])"
)


def add_facts(checkpoint: Checkpoint, root: Any, model: Weights, modules: dict[str, Record]) -> None:
    _add_module_facts(checkpoint, modules)
    contents = [(title_of(place).lower(), item) for place, item in walk(root) if not is_module(item)]
    tables = [(title, table) for title, item in contents if (table := _named(item))]
    settings = {key: value for _, table in reversed(tables) for key, value in table.items()}
    for module in {key.rpartition(".")[0] for key in checkpoint.tensors if key.endswith("weight_hh_l0")}:
        _add_settings(checkpoint, module, settings)
    epoch = _named(root).get("epoch")
    if isinstance(epoch, Integral):
        checkpoint.epoch = int(epoch)
    # A state dict's own mean and std are applied by the model, not to its data.
    own = model.title.lower() if model.place or not model.modules else None
    _add_scalers(checkpoint, contents, [(title, table) for title, table in tables if title != own])
    checkpoint.vocabulary = _vocabulary(checkpoint, contents)
    _add_losses(checkpoint, contents)


def _named(item: Any) -> dict[str, Any]:
    if isinstance(item, list | tuple):
        return {}
    return {key.lower(): value for key, value in members(item).items() if isinstance(key, str)}


def _add_module_facts(checkpoint: Checkpoint, modules: dict[str, Record]) -> None:
    children: dict[str, list[tuple[str, Record]]] = defaultdict(list)
    for name, module in modules.items():
        if join(name, "weight_hh_l0") in checkpoint.tensors or join(name, "weight_hh") in checkpoint.tensors:
            _add_settings(checkpoint, name, module.attributes)
        if name and not _PASSIVE.search(module.name):
            children[name.rpartition(".")[0]].append((name, module))
    for parent, inside in children.items():
        if parent in modules and modules[parent].name == "Sequential":  # elsewhere only forward() knows
            for (name, module), (_, following) in pairwise(inside):
                if module.name == "Linear" and following.name in _ACTIVATIONS:
                    checkpoint.activations[name] = _ACTIVATIONS[following.name]


def _add_settings(checkpoint: Checkpoint, module: str, settings: dict[str, Any]) -> None:
    if isinstance(settings.get("batch_first"), bool):
        checkpoint.batch_first.setdefault(module, settings["batch_first"])
    weight = checkpoint.tensors.get(
        join(module, "weight_hh_l0"), checkpoint.tensors.get(join(module, "weight_hh"))
    )
    relu = isinstance(settings.get("nonlinearity"), str) and settings["nonlinearity"] == "relu"
    if relu and weight is not None and weight.shape[:1] == weight.shape[1:]:
        checkpoint.variant[module] = "relu"


def _numbers(value: Any) -> np.ndarray | None:
    """A number, or a run of them along one axis."""
    if isinstance(value, list | tuple):
        value = [
            float(one) if isinstance(one, Tensor) and one.numel() == 1 else one for one in _detached(value)
        ]
        return np.array(value, float) if value and all(isinstance(one, Real) for one in value) else None
    if (
        isinstance(value, Tensor)
        and value.numel() <= value.untyped_storage().nbytes()
        and not value.is_complex()
    ):
        value = value.detach().double().numpy()
    if isinstance(value, Real | np.ndarray) and (array := np.asarray(value)).dtype.kind in "fiu":
        return array.astype(float).ravel() if array.size and array.squeeze().ndim < 2 else None
    return None


def _detached(values: Any) -> list[Any]:
    return [value.detach() if isinstance(value, Tensor) else value for value in values]


def _texts(value: Any) -> list[str] | None:
    listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return list(map(str, value)) if listed and len(value) and all(isinstance(v, str) for v in value) else None


def _scaler(offset: Any, scale: Any, columns: Any = None) -> Scaler | None:
    offset, scale = _numbers(offset), _numbers(scale)
    if offset is None or scale is None or len({len(offset), len(scale)} - {1}) > 1:
        return None
    offset, scale = (array.copy() for array in np.broadcast_arrays(offset, scale))
    if not np.isfinite([offset, scale]).all():
        return None
    names = _texts(columns) or []
    return Scaler(offset, np.where(scale == 0, 1.0, scale), tuple(names) if len(names) == len(offset) else ())


def _from_sklearn(fitted: dict[str, Any], kind: str, columns: Any) -> Scaler | None:
    columns = fitted.get("feature_names_in_", columns)
    if kind == "MinMaxScaler":  # scaled = raw × scale_ + min_
        stored = _scaler(fitted.get("min_"), fitted.get("scale_"))
        return stored and _scaler(-stored.offset / stored.scale, 1 / stored.scale, columns)
    offset = fitted.get("mean_", fitted.get("center_")) if fitted.get("with_mean", True) else None
    scale = fitted.get("scale_")
    if offset is None and scale is None:
        return None
    return _scaler(0.0 if offset is None else offset, 1.0 if scale is None else scale, columns)


def _from_statistics(given: dict[str, Any], columns: Any) -> Scaler | None:
    if "mean" in given:
        return _scaler(given["mean"], given.get("std", given.get("scale")), columns)
    low, high = _numbers(given.get("min")), _numbers(given.get("max"))
    if low is None or high is None or len(low) != len(high):
        return None
    return _scaler(low, high - low, columns)


def _add_scalers(
    checkpoint: Checkpoint, contents: list[tuple[str, Any]], tables: list[tuple[str, dict[str, Any]]]
) -> None:
    columns = next(
        (v for _, table in tables for k, v in table.items() if _COLUMNS.fullmatch(k) and _texts(v)), None
    )
    found: dict[str, Scaler | None] = {}
    for title, item in contents:
        if isinstance(item, Record) and re.fullmatch(
            r"sklearn\..*\.(Standard|MinMax|Robust|MaxAbs)Scaler", item.kind
        ):
            found[title] = _from_sklearn(item.attributes, item.name, columns)
    for title, table in tables:
        groups: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in table.items() if title not in found else ():
            words = re.findall(r"[a-z0-9]+", f"{title}.{key}")
            last = max((at for at, word in enumerate(words) if word in _STATISTICS), default=None)
            if last is not None and words[last] in key:
                statistic = _STATISTICS[words.pop(last)]
                # Any other word, as in reward_mean, makes it a statistic of something else.
                if all(w in _INPUT_WORDS | _TARGET_WORDS or _NEUTRAL_WORDS.fullmatch(w) for w in words):
                    groups["_".join(words)][statistic] = value
        found |= {name: _from_statistics(given, columns) for name, given in groups.items()}
    roles: dict[bool, list[tuple[str, Scaler]]] = {False: [], True: []}
    for title, scaler in found.items():
        if scaler:
            roles[bool(_TARGET_WORDS & set(re.findall("[a-z]+", title)) or title.endswith("scalery"))].append(
                (title, scaler)
            )
    for is_target, scalers in roles.items():
        if len({(one.offset.tobytes(), one.scale.tobytes()) for _, one in scalers}) > 1:
            names = ", ".join(title for title, _ in scalers[:3])
            checkpoint.notes.append(
                f"the file's scalers ({names}) are not used, as it does not say which applies"
            )
        elif scalers:
            setattr(checkpoint, "target_scaler" if is_target else "scaler", scalers[0][1])


def _vocabulary(checkpoint: Checkpoint, contents: list[tuple[str, Any]]) -> list[str] | None:
    sizes = next((tensor.shape for tensor in checkpoint.tensors.values() if tensor.ndim == 2), (0,))
    best: list[str] = []
    for title, item in contents:
        if not _VOCABULARY.search(title) or _NOT_VOCABULARY.search(title):
            continue
        tokens = _texts(item) or []
        if len(tokens) not in sizes:  # a list that leaves out the special tokens would shift every id
            tokens = []
        if isinstance(item, dict):
            pairs = [(k, v) if isinstance(v, str) else (v, k) for k, v in item.items()]
            by_id = {
                int(at): token for at, token in pairs if isinstance(at, Integral) and isinstance(token, str)
            }
            if (
                by_id
                and len(by_id) == len(item)
                and min(by_id) >= 0
                and max(by_id) < min(max(sizes), 2 * len(by_id))
            ):
                tokens = [str(by_id.get(at, f"<{at}>")) for at in range(max(by_id) + 1)]
        best = max(best, tokens, key=lambda one: (len(one) == sizes[0], len(one)))
    return best or None


def _add_losses(checkpoint: Checkpoint, contents: list[tuple[str, Any]]) -> None:
    for title, item in contents:
        series = {title: item}
        if (
            isinstance(item, list) and item and all(isinstance(row, dict) for row in item)
        ):  # one dict an epoch
            series = {
                join(title, k.lower()): [row.get(k) for row in item] for k in item[0] if isinstance(k, str)
            }
        for name, values in series.items():
            last = name.rpartition(".")[2]
            plain_history = "hist" in name and last in ("train", "val", "valid", "validation", "test")
            if not (_METRIC.search(name) or plain_history) or re.search("weight|callbacks|optim", name):
                continue
            if (numbers := _numbers(values)) is not None and len(numbers) > 1:
                key = f"{last}_loss" if plain_history and not _METRIC.search(name) else last
                checkpoint.losses[key if _METRIC.search(key) and key not in checkpoint.losses else name] = (
                    numbers.tolist()
                )
