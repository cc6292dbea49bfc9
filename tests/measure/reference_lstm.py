"""A float64 LSTM in NumPy, with its own backpropagation through time. It shares nothing with the package."""

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def forward(weights, x, nudge=None):
    """`x` is (T, D). `nudge` is (name, step, vector), added to "hidden" or "cell" as it is computed."""
    w_ih, w_hh, b_ih, b_hh = weights
    h = c = np.zeros(w_hh.shape[1])
    steps = []

    def nudged(name, t, value):
        return value + nudge[2] if nudge and nudge[:2] == (name, t) else value

    for t, x_t in enumerate(x):
        i, f, g, o = np.split(w_ih @ x_t + b_ih + w_hh @ h + b_hh, 4)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        c = nudged("cell", t, f * c + i * g)
        h = nudged("hidden", t, o * np.tanh(c))
        steps.append({"input": i, "forget": f, "candidate": g, "output": o, "cell": c, "hidden": h})
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}


def backward(weights, values, readout):
    """The gradient of `readout · h_T` to h and c at every step."""
    i, f, g, o, c = (values[name] for name in ("input", "forget", "candidate", "output", "cell"))
    to_hidden, to_cell = np.zeros_like(c), np.zeros_like(c)
    dh, dc = readout, 0
    for t in reversed(range(len(c))):
        dc = dc + dh * o[t] * (1 - np.tanh(c[t]) ** 2)
        to_hidden[t], to_cell[t] = dh, dc
        before = c[t - 1] if t else 0
        dz = np.concatenate(
            [
                dc * g[t] * i[t] * (1 - i[t]),
                dc * before * f[t] * (1 - f[t]),
                dc * i[t] * (1 - g[t] ** 2),
                dh * np.tanh(c[t]) * o[t] * (1 - o[t]),
            ]
        )
        dh, dc = weights[1].T @ dz, dc * f[t]
    return {"hidden": to_hidden, "cell": to_cell}
