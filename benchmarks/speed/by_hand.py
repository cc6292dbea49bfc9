"""The step loop that people write by hand, computing the same results as `trace` and `gate_stats`."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

Step = tuple[str, int, dict[str, Tensor], Tensor | None]  # layer, step, values, and the rows that are real


def steps(module: nn.RNNBase, x: Tensor, lengths: Tensor | None) -> Iterator[Step]:
    rows, total, _ = x.shape
    for layer in range(module.num_layers):
        outputs = []
        for suffix in ("", "_reverse")[: 1 + module.bidirectional]:
            name = f"l{layer}{suffix}"
            w_ih, w_hh, b_ih, b_hh = (
                getattr(module, f"{part}_{name}") for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            h = c = x.new_zeros(rows, module.hidden_size)
            hidden = []
            for t in reversed(range(total)) if suffix else range(total):
                from_x, from_h = torch.addmm(b_ih, x[:, t], w_ih.T), torch.addmm(b_hh, h, w_hh.T)
                if isinstance(module, nn.LSTM):
                    i, f, g, o = (from_x + from_h).chunk(4, 1)
                    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
                    c = f * c + i * g
                    h = o * c.tanh()
                    values = {"input": i, "forget": f, "candidate": g, "output": o, "cell": c, "hidden": h}
                else:
                    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, 1), from_h.chunk(3, 1)
                    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
                    n = (x_n + r * h_n).tanh()
                    h = (1 - z) * n + z * h
                    values = {"reset": r, "update": z, "candidate": n, "hidden": h}
                real = None if lengths is None else t < lengths
                if real is not None and suffix:
                    h, c = h * real[:, None], c * real[:, None]
                hidden.append(h)
                yield name, t, values, real
            outputs.append(torch.stack(hidden[::-1] if suffix else hidden, 1))
        x = torch.cat(outputs, 2) if module.bidirectional else outputs[0]


def trace(module: nn.RNNBase, x: Tensor, lengths: Tensor | None) -> dict[str, dict[str, Tensor]]:
    kept: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for name, _, values, _ in steps(module, x, lengths):
        for gate, value in values.items():
            kept[name][gate].append(value)
    return {
        name: {
            gate: torch.stack(parts[::-1] if name.endswith("reverse") else parts, 1)
            for gate, parts in gates.items()
        }
        for name, gates in kept.items()
    }


def gate_stats(
    module: nn.RNNBase, x: Tensor, lengths: Tensor | None
) -> dict[str, dict[str, dict[str, Tensor]]]:
    """Traces first and reduces whole tensors afterwards, which is faster than reducing at every step."""
    real = None if lengths is None else torch.arange(x.shape[1]) < lengths[:, None]
    stats: dict[str, dict[str, dict[str, Tensor]]] = defaultdict(dict)
    for name, gates in trace(module, x, lengths).items():
        for gate, values in gates.items():
            counts = len(x) * values.shape[2] if real is None else real.sum(0) * values.shape[2]
            masked = values if real is None else values * real[..., None]
            step_square = masked.square().sum((0, 2)) / counts
            if gate in ("cell", "hidden"):
                stats[name][gate] = {"norm": step_square.sqrt()}
                continue
            flat = values.flatten(0, 1) if real is None else values[real]
            low, high = (-0.8, 0.8) if gate == "candidate" else (0.1, 0.9)
            mean, step_mean = flat.mean(0), masked.sum((0, 2)) / counts
            stats[name][gate] = {
                "mean": mean,
                "std": (flat.square().mean(0) - mean**2).sqrt(),
                "closed": (flat < low).float().mean(0),
                "open": (flat > high).float().mean(0),
                "step_mean": step_mean,
                "step_std": (step_square - step_mean**2).sqrt(),
            }
    return stats
