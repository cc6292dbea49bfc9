"""The datasets, and the split that each belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from benchmarks.accuracy import recordings, sources, synthetic, texts


@dataclass(frozen=True)
class Dataset:
    split: str
    task: str  # class, regression, forecast, next-token, tagging
    load: Callable[[], Any]  # examples; for a forecast, a (T, D) series whose first column is the target
    tokens: bool = False
    ragged: bool = False
    stride: int = 1  # of a forecast's windows
    settings: dict[str, Any] = field(default_factory=dict)  # what a competent person would train it with


def forecast(split: str, package: str, name: str, columns: tuple[int, ...], stride: int) -> Dataset:
    return Dataset(split, "forecast", partial(sources.series, package, name, columns), stride=stride)


CALIBRATION, VALIDATION, REVIEW, AUDIT, SURVEY, TRIAL, REPORT = SPLITS = (
    "calibration",
    "validation",
    "review",
    "audit",
    "survey",
    "trial",
    "report",
)
LONG_MEMORY = {"chrono": True, "rate": 0.01, "steps": 400}
BLEEDING = "KDD-TSAD_135/135_UCR_Anomaly_InternalBleeding16_TEST.csv"
AEON_TOPICS = partial(texts.topics, "aeon", ("classification", "clustering", "distances", "transformations"))
ESTIMATORS = partial(texts.topics, "aeon", ("anomaly_detection", "forecasting", "regression"))
SKTIME_TOPICS = partial(texts.topics, "sktime", ("forecasting", "classification"))

DATASETS = {
    "vowels": Dataset(
        CALIBRATION, "class", partial(sources.archive_set, "aeon", "JapaneseVowels"), ragged=True
    ),
    "italy": Dataset(CALIBRATION, "class", partial(sources.archive_set, "aeon", "ItalyPowerDemand")),
    "pressure": forecast(CALIBRATION, "aeon", BLEEDING, (1,), stride=5),
    "words": Dataset(CALIBRATION, "next-token", texts.words, tokens=True, ragged=True),
    "aeon-spaces": Dataset(CALIBRATION, "tagging", partial(texts.word_starts, "aeon"), tokens=True),
    "aeon-topics": Dataset(CALIBRATION, "class", AEON_TOPICS, tokens=True, ragged=True),
    "recall": Dataset(CALIBRATION, "class", synthetic.recall, tokens=True, settings=LONG_MEMORY),
    "tally": Dataset(
        CALIBRATION, "regression", partial(synthetic.count, 2, 25, False), tokens=True, ragged=True
    ),
    "plaid": Dataset(
        VALIDATION, "class", recordings.plaid, ragged=True, settings={"rate": 0.01, "steps": 400}
    ),
    "motions": Dataset(VALIDATION, "class", recordings.motions),
    "gait": forecast(VALIDATION, "aeon", "Daphnet_S06R02E0/S06R02E0.csv", (8, 7, 9, 2, 5), stride=1),
    "ecg": forecast(VALIDATION, "sktime", "mitdb/mitdb.csv", (0,), stride=2),
    "code": Dataset(VALIDATION, "next-token", texts.code, tokens=True, ragged=True),
    "sktime-spaces": Dataset(VALIDATION, "tagging", partial(texts.word_starts, "sktime"), tokens=True),
    "sktime-topics": Dataset(VALIDATION, "class", SKTIME_TOPICS, tokens=True, ragged=True),
    "delayed-value": Dataset(VALIDATION, "regression", synthetic.delayed_value, settings=LONG_MEMORY),
    "majority": Dataset(VALIDATION, "class", partial(synthetic.count, 3, 33, True), tokens=True, ragged=True),
    "gunpoint": Dataset(REVIEW, "class", partial(recordings.thinned, "GunPoint", 6), settings={"rate": 0.01}),
    "gestures": Dataset(
        REVIEW,
        "class",
        partial(recordings.thinned, "PickupGestureWiimoteZ", 10),
        ragged=True,
        settings={"rate": 0.01},
    ),
    "ankle": forecast(REVIEW, "aeon", "Daphnet_S06R02E0/S06R02E0.csv", (1, 3, 4, 6), stride=1),
    "heartbeat": forecast(REVIEW, "aeon", "UnitTest/ecg-diff-count-3_TRAIN_NA.csv", (1,), stride=1),
    "identifiers": Dataset(REVIEW, "next-token", texts.identifiers, tokens=True, ragged=True),
    "brackets": Dataset(REVIEW, "tagging", texts.brackets, tokens=True),
    "other-topics": Dataset(
        REVIEW,
        "class",
        partial(texts.topics, "sktime", ("transformations", "datatypes", "libs")),
        tokens=True,
        ragged=True,
    ),
    "first-sign": Dataset(REVIEW, "class", synthetic.first_sign, settings=LONG_MEMORY),
    "pairs": Dataset(REVIEW, "regression", synthetic.pairs, tokens=True, ragged=True),
    "digits": Dataset(AUDIT, "class", recordings.digits, ragged=True),
    "arrowheads": Dataset(
        AUDIT, "class", partial(recordings.thinned, "ArrowHead", 10), settings={"rate": 0.01}
    ),
    "devices": forecast(AUDIT, "sktime", "segmentation/ElectricDevices.csv", (1,), stride=1),
    "temperatures": Dataset(AUDIT, "forecast", recordings.temperatures, stride=3),
    "class-names": Dataset(AUDIT, "next-token", texts.class_names, tokens=True, ragged=True),
    "quotes": Dataset(AUDIT, "tagging", texts.quotes, tokens=True),
    "libraries": Dataset(AUDIT, "class", texts.libraries, tokens=True, ragged=True),
    "early-sum": Dataset(AUDIT, "regression", synthetic.early_sum, settings=LONG_MEMORY),
    "rises": Dataset(AUDIT, "regression", synthetic.rises, tokens=True, ragged=True),
    "leaves": Dataset(SURVEY, "class", partial(recordings.thinned, "OSULeaf", 14), settings={"rate": 0.01}),
    "appliances": Dataset(SURVEY, "class", recordings.appliances, ragged=True, settings={"rate": 0.01}),
    "pulse": Dataset(SURVEY, "forecast", recordings.pulse, stride=5),
    "veins": Dataset(SURVEY, "forecast", recordings.venous_pressure, stride=6),
    "cities": Dataset(SURVEY, "next-token", texts.cities, tokens=True, ragged=True),
    "capitals": Dataset(SURVEY, "tagging", texts.capitals, tokens=True),
    "estimators": Dataset(SURVEY, "class", ESTIMATORS, tokens=True, ragged=True),
    "early-peak": Dataset(SURVEY, "class", synthetic.early_peak, settings=LONG_MEMORY),
    "echoes": Dataset(SURVEY, "regression", synthetic.echoes, tokens=True, ragged=True),
    "transients": Dataset(TRIAL, "class", recordings.transients, settings={"rate": 0.01}),
    "exercises": Dataset(TRIAL, "class", recordings.exercises, ragged=True),
    "wrist": Dataset(TRIAL, "forecast", recordings.wrist, stride=3),
    "contours": Dataset(TRIAL, "forecast", partial(recordings.end_to_end, "OSULeaf", 40), stride=6),
    "modules": Dataset(TRIAL, "next-token", texts.modules, tokens=True, ragged=True),
    "underscores": Dataset(TRIAL, "tagging", texts.underscores, tokens=True),
    "name-kinds": Dataset(TRIAL, "class", texts.name_kinds, tokens=True, ragged=True),
    "early-gap": Dataset(TRIAL, "regression", synthetic.early_gap, settings=LONG_MEMORY),
    "kinds-seen": Dataset(TRIAL, "regression", synthetic.kinds_seen, tokens=True, ragged=True),
    "seasons": Dataset(REPORT, "class", recordings.seasons),
    "arms": Dataset(REPORT, "class", partial(recordings.exercises, "side", 17), ragged=True),
    "fingertip": Dataset(REPORT, "forecast", recordings.fingertip, stride=5),
    "hand": Dataset(REPORT, "forecast", partial(recordings.end_to_end, "GunPoint", 120), stride=7),
    "airfields": Dataset(REPORT, "next-token", texts.airfields, tokens=True, ragged=True),
    "right-sides": Dataset(REPORT, "tagging", texts.right_sides, tokens=True),
    "code-origins": Dataset(REPORT, "class", texts.code_origins, tokens=True, ragged=True),
    "early-order": Dataset(REPORT, "class", synthetic.early_order, tokens=True, settings=LONG_MEMORY),
    "longest-run": Dataset(REPORT, "regression", synthetic.longest_run, tokens=True, ragged=True),
}


@cache
def examples(name: str) -> Any:
    return DATASETS[name].load()
