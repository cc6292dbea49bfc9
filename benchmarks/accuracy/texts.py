"""Tasks on real text."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from benchmarks.accuracy import sources
from benchmarks.accuracy.sources import Examples


def encode(texts: Sequence[Sequence[str]], size: int = 400) -> list[np.ndarray]:
    """0 is kept for padding, and 1 for rare tokens."""
    common = Counter(token for text in texts for token in text).most_common(size)
    ids = {token: rank + 2 for rank, (token, _) in enumerate(common)}
    return [np.array([ids.get(token, 1) for token in text]) for text in texts]


def next_character(texts: Sequence[str]) -> Examples:
    encoded = encode(texts, 60)
    return [ids[:-1] for ids in encoded], [ids[1:] for ids in encoded]


def words() -> Examples:
    return next_character(
        [f"^{word}$" for line in sources.prose("aeon")[::8] for word in line if 3 < len(word) < 15]
    )


def code() -> Examples:
    return next_character([line[:25] for line in sources.source_lines("sktime", "forecasting")[::4]])


def identifiers() -> Examples:
    names = dict.fromkeys(re.findall(r"\b[a-z_]{5,16}\b", " ".join(sources.source_lines("aeon"))))
    return next_character([f"^{name}$" for name in names if "_" in name])


def class_names() -> Examples:
    text = " ".join(sources.source_lines("sktime"))
    names = dict.fromkeys(re.findall(r"\b(?:[A-Z][a-z]+){2,4}\b", text))
    return next_character([f"^{name}$" for name in names if len(name) < 22])


def airports(column: str) -> list[str]:
    return [
        row[column] for row in csv.DictReader(sources.packed_lines("vega_datasets", "_data/airports.csv"))
    ]


def cities() -> Examples:
    return next_character([f"^{city}$" for city in dict.fromkeys(airports("city")) if len(city) < 20])


def modules() -> Examples:
    names = re.findall(r"\.([a-z_0-9]{4,18})\b", " ".join(sources.source_lines("sktime")))
    return next_character([f"^{name}$" for name in list(dict.fromkeys(names))])


def underscores() -> Examples:
    """Which letters followed an underscore, in names without them."""
    names = dict.fromkeys(re.findall(r"\b[a-z]+(?:_[a-z]+)+\b", " ".join(sources.source_lines("sktime"))))
    parts = [name.split("_") for name in names if len(name.replace("_", "")) >= 16]
    starts = [np.array([int(i == 0) for word in part for i in range(len(word))][:16]) for part in parts]
    return encode(["".join(part)[:16] for part in parts], 60), starts


def name_kinds() -> Examples:
    """Whether a run of letters is a city, a word of documentation or the name of a class."""
    classes = re.findall(r"class (\w+)", " ".join(sources.source_lines("sktime")))
    kinds = airports("city"), [word for line in sources.prose("sktime") for word in line], classes
    letters = [dict.fromkeys(re.sub("[^a-z]", "", name.lower())[:14] for name in kind) for kind in kinds]
    names = [(name, i) for i, kind in enumerate(letters) for name in list(kind)[:1000] if len(name) > 3]
    return encode([name for name, _ in names], 60), [kind for _, kind in names]


def capitals() -> Examples:
    """Which letters were capitals, in airports' names without case or spaces."""
    names = [name.replace(" ", "")[:14] for name in airports("name") if len(name.replace(" ", "")) >= 14]
    return encode([name.lower() for name in names], 60), [
        np.array([c.isupper() for c in name], int) for name in names
    ]


def quotes() -> Examples:
    """Whether each character of a line of code stands inside a string."""
    lines = [line[:28] for line in sources.source_lines("sktime") if len(line) >= 28 and '"' in line[:20]][
        ::8
    ]
    return encode(lines, 60), [np.cumsum([c == '"' for c in line]) % 2 for line in lines]


def libraries() -> Examples:
    """Which package a line of documentation comes from."""
    parts = sources.prose("mlxtend"), sources.prose("aeon", "networks"), sources.prose("sktime", "utils")
    lines = [(line[:14], i) for i, part in enumerate(parts) for line in part[:900]]
    return encode([line for line, _ in lines]), [package for _, package in lines]


def brackets() -> Examples:
    """Whether each character of a line of code stands inside round brackets."""
    lines = [line[:24] for line in sources.source_lines("aeon") if len(line) >= 24 and "(" in line[:16]][::4]
    depths = [np.cumsum([(c == "(") - (c == ")") for c in line]) for line in lines]
    return encode(lines, 60), [(depth > 0).astype(int) for depth in depths]


def word_starts(package: str) -> Examples:
    """Where each word begins, in text without its spaces."""
    lines = [line for line in sources.prose(package)[::3] if len("".join(line)) >= 20]
    starts = [np.array([int(i == 0) for word in line for i in range(len(word))][:20]) for line in lines]
    return encode(["".join(line)[:20] for line in lines]), starts


def topics(package: str, folders: Sequence[str]) -> Examples:
    """Which part of a package a line of its documentation comes from."""
    lines = [
        (line[:16], i) for i, folder in enumerate(folders) for line in sources.prose(package, folder)[:900]
    ]
    return encode([line for line, _ in lines]), [topic for _, topic in lines]


def airfields() -> Examples:
    return next_character([f"^{name}$" for name in dict.fromkeys(airports("name")) if len(name) < 22])


def right_sides() -> Examples:
    """Whether each character of a line of code follows an equals sign."""
    lines = [line[:26] for line in sources.source_lines("mlxtend") if len(line) >= 26 and "=" in line[:22]]
    return encode(lines, 60), [(np.cumsum([c == "=" for c in line]) > 0).astype(int) for line in lines]


def code_origins() -> Examples:
    """Which package a line of code comes from, by its names and signs."""
    packages = "heartpy", "pyts", "tslearn"
    parts = (
        [re.findall(r"\w+|\S", line) for line in sources.source_lines(each) if "=" in line]
        for each in packages
    )
    lines = [(line[:18], i) for i, part in enumerate(parts) for line in part[:: len(part) // 700][:700]]
    return encode([line for line, _ in lines]), [package for _, package in lines]
