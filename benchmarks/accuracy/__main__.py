"""python -m benchmarks.accuracy train | score | show CASE | advice | runs"""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from rich.console import Console

from benchmarks.accuracy import advice, runs, tables, zoo
from benchmarks.accuracy.datasets import SPLITS
from benchmarks.accuracy.outcomes import examine, outcomes
from benchmarks.accuracy.published import published_flags
from benchmarks.accuracy.sight import CLASS, WAYS
from lstmdoctor.report.terminal import print_report


def over(cases: list[Any], work: Callable[[Any], Any], jobs: int) -> list[Any]:
    if jobs == 1:
        return list(map(work, cases))
    with ProcessPoolExecutor(jobs, get_context("spawn"), partial(torch.set_num_threads, 1)) as pool:
        return list(pool.map(work, cases))


def chosen(args: argparse.Namespace) -> list[zoo.Case]:
    if cases := zoo.cases(args.split, args.only):
        return cases
    raise SystemExit("no confirmed case matches; `python -m benchmarks.accuracy train` makes them")


def train(args: argparse.Namespace) -> None:
    """Train the models whose settings the cache lacks. After changing the training code, delete it."""
    torch.set_flush_denormal(True)  # vanishing gradients are otherwise several times slower
    for case in zoo.train(args.split, args.only):
        print(f"{case.name}: {tables.describe(case)}; {case.unconfirmed or 'confirmed'}", flush=True)
    print("\n" + tables.census(zoo.cases(args.split, args.only, confirmed=False)))


def score(args: argparse.Namespace) -> None:
    """Diagnose every confirmed case, and print the figures and each slip as Markdown."""
    cases, ways = chosen(args), args.way or list(WAYS)
    results = over(cases, partial(outcomes, ways=ways, resample=not args.quick), args.jobs)
    by_way = {way: [result[i] for result in results] for i, way in enumerate(ways)}
    print(tables.census(zoo.cases(args.split, args.only, confirmed=False)))
    print(tables.targets(by_way), tables.per_rule(by_way), *tables.slips(by_way), sep="\n", flush=True)
    if not args.quick:
        print(tables.published(cases, over(cases, published_flags, args.jobs)))


def show(args: argparse.Namespace) -> None:
    """Print one case's label and report."""
    case = next((c for c in zoo.cases(only=args.case, confirmed=False) if c.name == args.case), None)
    if case is None:
        raise SystemExit(f"no trained case is named {args.case}; see {zoo.CASES}")
    print(case.arguments["design"], case.faults or "healthy", case.facts, sep="\n")
    print(f"{tables.describe(case)}; {case.unconfirmed or 'confirmed'}")
    for way in args.way or [CLASS]:
        print(f"\n{tables.TITLES[way]}:")
        print_report(examine(case, way), Console())


def follow_advice(args: argparse.Namespace) -> None:
    """Apply the printed fix to each model that its fault hurts, and count those that recover."""
    torch.set_flush_denormal(True)
    print(advice.summary(over([case for case in chosen(args) if case.hurts], advice.follow, args.jobs)))


def score_runs(args: argparse.Namespace) -> None:
    """Train runs with faults in the loop, unless the cache has them, and score `history` on their logs."""
    datasets = [name for name in runs.datasets_in(args.split) if args.only in name]
    print(runs.summary([outcome for each in over(datasets, runs.outcomes_of, args.jobs) for outcome in each]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy")
    commands = parser.add_subparsers(required=True)
    named = {"train": train, "score": score, "show": show, "advice": follow_advice, "runs": score_runs}
    for name, command in named.items():
        sub = commands.add_parser(name, help=command.__doc__)
        sub.set_defaults(command=command)
        if command is show:
            sub.add_argument("case")
        else:
            # The report split is looked at only on request, so that nothing is tuned on it by accident.
            sub.add_argument("--split", choices=SPLITS, default=None if command is train else SPLITS[0])
            sub.add_argument("--only", default="", metavar="TEXT", help="the cases whose names contain this")
        if command in (score, show):
            sub.add_argument("--way", choices=WAYS, nargs="+", action="extend")
        if command in (score, follow_advice, score_runs):
            sub.add_argument("--jobs", type=int, default=1)
        if command is score:
            sub.add_argument("--quick", action="store_true", help="no second sample, no published rules")
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.command(args)


if __name__ == "__main__":
    main()
