"""The flags that commands share, declared once and gathered into `Options`."""

import ast
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lstmdoctor.errors import InputError
from lstmdoctor.options import Activation, FailOn, Format, Loss, Options, Readout, Scale, Task

Command = Callable[..., None]

FormatFlag = Annotated[Format, typer.Option("--format", help="Output format.")]
FailOnFlag = Annotated[FailOn, typer.Option(help="Exit with 1 at this severity or above.")]

# Panel title, then field of Options: (type, flag, metavar, help)
MODEL = "Model", {
    "model": (str, "--model", "FILE:CLASS", "Your class or factory, from a .py or .ipynb file. Its script is not run."),
    "args": (list[str], "--arg", "NAME=VALUE", "A constructor argument, or a value that the class needs."),
}  # fmt: skip
RULES = "Rules", {
    "select": (list[str], "--select", "RULE,...", "Run only these rules."),
    "ignore": (list[str], "--ignore", "RULE,...", "Leave these rules out."),
}  # fmt: skip
DATA = "Data", {
    "samples": (int, "--samples", "N", "Examine a seeded random sample of N sequences."),
    "all": (bool, "--all", None, "Examine every sequence."),
    "device": (str, "--device", "NAME", "cpu, cuda or mps. The default is CUDA where there is one."),
    "window": (int, "--window", "N", "Table: rows per sequence."),
    "columns": (list[str], "--columns", "A,B", "Table: the input columns, in the model's order."),
    "target": (str, "--target", "A", "Table: the column to predict."),
    "scale": (Scale, "--scale", "KIND", "Table: scale as in training: standard, minmax (0 to 1) or symmetric (-1 to 1)."),
    "scale_from": (Path, "--scale-from", "TRAIN", "Table: take the scaling statistics from this file."),
}  # fmt: skip
OVERRIDES = "Overrides for assumptions", {
    "readout": (Readout, "--readout", "NAME", "What the head reads: last, final, mean, max, sum, attention or steps; or, through the padding, padded, final-padded, mean-padded or attention-padded."),
    "activation": (Activation, "--activation", "NAME", "Activation in the head: none, relu, tanh, sigmoid, gelu, leaky-relu, elu or silu."),
    "task": (Task, "--task", "NAME", "class, binary, regression or per-step."),
    "pad_side": (Literal["left", "right", "none"], "--pad-side", "SIDE", "left, right or none."),
    "pad_value": (float, "--pad-value", "V", "The padding value or token id."),
    "loss": (Loss, "--loss", "NAME", "Training loss: cross-entropy, nll, bce, bce-logits, mse or mae."),
}  # fmt: skip


def with_options(*panels: tuple[str, dict[str, Any]]) -> Callable[[Command], Command]:
    """Gives a command the panels' flags, and passes them to it as its `options` parameter."""
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, typer.Option(flag, metavar=metavar, help=text, rich_help_panel=title)
            ],
        )
        for title, panel in panels
        for name, (kind, flag, metavar, text) in panel.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {flag.name: values.pop(flag.name) for flag in flags}
            parsed = {name: _parse(name, value) for name, value in given.items() if value is not None}
            command(options=Options(**parsed), **values)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in (*own, *flags)}
        return run

    return decorate


def _parse(name: str, value: Any) -> Any:
    if name == "args":
        return dict(map(_constructor_argument, value))
    if isinstance(value, list):
        return tuple(part.strip() for item in value for part in item.split(",") if part.strip())
    return value


def _constructor_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--arg takes NAME=VALUE, not {text!r}")
    try:
        return name.strip(), ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name.strip(), value
