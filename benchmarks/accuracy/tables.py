"""The benchmark's figures, as Markdown."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.accuracy import sight
from benchmarks.accuracy.outcomes import Outcome
from benchmarks.accuracy.published import PUBLISHED
from benchmarks.accuracy.zoo import Case

TITLES = {sight.WEIGHTS: "Weights only", sight.DATA: "Checkpoint with data", sight.CLASS: "Own class"}
ByWay = dict[str, list[Outcome]]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))
    return f"## {title}\n\n" + "\n".join(lines) + "\n"


def share(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags)}/{len(flags)} ({sum(flags) / len(flags):.1%})" if flags else "–"


def census(cases: list[Case]) -> str:
    def row(title: str, group: list[Case]) -> list[object]:
        kept = Counter(bool(case.faults) for case in group if not case.unconfirmed)
        reasons = Counter(case.unconfirmed for case in group if case.unconfirmed)
        return [
            title,
            kept[False],
            kept[True],
            "; ".join(f"{n} {why}" for why, n in reasons.most_common()) or 0,
        ]

    datasets = dict.fromkeys((case.dataset, case.split) for case in cases)
    rows = [
        row(f"{name} ({split})", [case for case in cases if case.dataset == name]) for name, split in datasets
    ]
    return table(
        "Models", ("Dataset", "Healthy", "Faulty", "Left out, as unconfirmed"), [*rows, row("All", cases)]
    )


def targets(by_way: ByWay) -> str:
    def order_found(faults: set[str]) -> Callable[[Outcome], bool | None]:
        return lambda o: "gate-order" in o.rules if faults & set(o.planted) else None

    # Each measure gives None for an outcome that it does not count.
    measures: list[tuple[str, str, Callable[[Outcome], bool | None]]] = [
        ("Faults found, of those the way can see", "≥ 97%", lambda o: o.found if o.visible else None),
        ("True root cause listed first", "≥ 92%", lambda o: o.root_first if o.visible else None),
        ("Healthy models with a warning or error", "≤ 1%", lambda o: None if o.planted else o.found),
        ("Faulty models called healthy", "0", lambda o: o.cleared if o.planted else None),
        ("Gate order found: LSTMs of 32+ units, candidate moved", "≥ 90%", order_found({"lstm-order"})),
        ("Gate order found: smaller LSTMs", "", order_found({"small-lstm-order"})),
        ("Gate order found: f i g o, and GRUs", "", order_found({"swapped-gates", "gru-order"})),
        (
            "Verdict unchanged by another sample",
            "≥ 98%",
            lambda o: o.other_verdict == o.verdict if o.other_verdict else None,
        ),
        ("Healthy models called healthy", "", lambda o: None if o.planted else o.verdict == "healthy"),
        (
            "Wrong root cause for a fault that the way cannot see",
            "",
            lambda o: misled(o) if o.planted and not o.visible else None,
        ),
        ("Refused or crashed", "", lambda o: o.verdict in ("refused", "crashed")),
    ]
    rows = (
        [
            title,
            target,
            *(share(flag for flag in map(measure, group) if flag is not None) for group in by_way.values()),
        ]
        for title, target, measure in measures
    )
    return table("Targets", ("", "Target", *(TITLES[way] for way in by_way)), rows)


def misled(outcome: Outcome) -> bool:
    return outcome.found and not outcome.root_first


def per_rule(by_way: ByWay) -> str:
    def cell(rule: str, group: list[Outcome]) -> str:
        own = [(o, fault) for o in group for fault in o.visible if sight.roots(o.way, fault)[0] == rule]
        alarms = sum(rule in o.rules for o in group if not o.planted)
        named, first = sum(o.names(fault) for o, fault in own), sum(o.root_first for o, _ in own)
        return f"{len(own)} · {named} · {first} · {alarms}" if own or alarms else "–"

    rules = [fault.roots[0] for fault in sight.SIGHTS.values()]
    rules += [rule for group in by_way.values() for o in group if not o.planted for rule in o.rules]
    rows = ([rule, *(cell(rule, group) for group in by_way.values())] for rule in dict.fromkeys(rules))
    return table(
        "By rule: planted · root named · root first · false alarms",
        ("Rule", *(TITLES[way] for way in by_way)),
        rows,
    )


def published(cases: list[Case], flags: list[set[str] | None]) -> str:
    traced = [(case, fired) for case, fired in zip(cases, flags, strict=True) if fired is not None]
    groups = (
        [fired for case, fired in traced if case.faults],
        [
            fired
            for case, fired in traced
            if any(f["roots"][0] in ("saturated-gates", "unscaled-input") for f in case.faults)
        ],
        [fired for case, fired in traced if not case.faults],
    )
    return table(
        f"Published saturation rules, re-implemented on our traces ({len(traced)} of {len(cases)} ran)",
        ("Rule", "Faulty flagged", "Of those with a high rate or unscaled input", "Healthy flagged"),
        ([title, *(share(title in fired for fired in group) for group in groups)] for title in PUBLISHED),
    )


def describe(case: Case) -> str:
    twin = "" if case.twin_score is None else f", twin {case.twin_score:.3f}"
    return f"{case.metric} {case.score:.3f}{twin}, baseline {case.baseline:.3f}"


def slips(by_way: ByWay) -> Iterator[str]:
    kinds: dict[str, Callable[[Outcome], object]] = {
        "Crashed": lambda o: o.verdict == "crashed",
        "False alarms": lambda o: o.found and not o.planted,
        "Missed": lambda o: o.visible and not o.found,
        "Wrong root cause": lambda o: o.visible and misled(o),
        "Called healthy, unseen and with no word of the skipped rule": lambda o: (
            o.planted and not o.visible and o.cleared
        ),
        "Wrong root cause for a fault that the way cannot see": lambda o: (
            o.planted and not o.visible and misled(o)
        ),
        "Refused": lambda o: o.verdict == "refused" and not o.visible,
        "Verdict changed by another sample": lambda o: o.other_verdict not in (None, o.verdict),
    }
    for title, applies in kinds.items():
        lines = [line(o) for group in by_way.values() for o in group if applies(o)]
        if lines:
            yield f"## {title} ({len(lines)})\n\n" + "\n".join(lines) + "\n"


def line(o: Outcome) -> str:
    verdict = o.verdict if o.other_verdict in (None, o.verdict) else f"{o.verdict}, then {o.other_verdict}"
    said = f"{', '.join(o.rules)}: {o.findings[0].message}" if o.found else o.headline
    return f"- {o.way} `{o.case.name}` ({describe(o.case)}) → {verdict}: {' '.join(said.split())[:200]}"
