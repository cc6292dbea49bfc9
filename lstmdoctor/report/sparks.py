"""Small charts made of characters."""

import numpy as np
from rich.text import Text

_BARS = "▁▂▃▄▅▆▇█"
_SHADES = " ░▒▓█"
_VIRIDIS = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])


def resample(values: np.ndarray, count: int, axis: int = 0) -> np.ndarray:
    """Means over `count` equal stretches; fewer values than that are repeated."""
    size = values.shape[axis]
    starts = np.arange(count) * size // count
    sums = np.add.reduceat(values, starts, axis, float)
    spans = np.maximum(np.diff(starts, append=size), 1)
    return sums / np.expand_dims(spans, [other for other in range(values.ndim) if other != axis])


def sparkline(values: np.ndarray, width: int, low: float | None = None, high: float | None = None) -> str:
    """One bar a column, from `low` to `high`, by default the values' own range. NaN leaves a gap."""
    values = resample(np.asarray(values), width)
    finite = values[np.isfinite(values)]
    low = finite.min(initial=np.inf) if low is None else low
    high = finite.max(initial=-np.inf) if high is None else high
    levels = np.clip((values - low) / ((high - low) or 1) * len(_BARS), 0, len(_BARS) - 1)
    return "".join(
        _BARS[int(level)] if np.isfinite(value) else " " for level, value in zip(levels, values, strict=True)
    )


def heatmap(values: np.ndarray, width: int, height: int, colour: bool) -> list[Text]:
    """(steps, units) from 0 to 1, with units sorted by their mean, the highest on top."""
    values = np.nan_to_num(values)[:, np.argsort(-values.mean(0))]
    height = min(height, values.shape[1])
    grid = resample(resample(values, width), height * (1 + colour), axis=1).T.clip(0, 1)
    if not colour:
        return [
            Text("".join(_SHADES[min(int(v * len(_SHADES)), len(_SHADES) - 1)] for v in row)) for row in grid
        ]
    stops = np.linspace(0, 1, len(_VIRIDIS))
    pixels = np.stack([np.interp(grid, stops, channel) for channel in _VIRIDIS.T], -1).astype(np.uint8)
    return [
        Text.assemble(
            *(
                ("▀", f"#{bytes(top).hex()} on #{bytes(bottom).hex()}")
                for top, bottom in zip(*pair, strict=True)
            )
        )
        for pair in zip(pixels[::2], pixels[1::2], strict=True)
    ]
