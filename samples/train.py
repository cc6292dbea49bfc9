"""Trains the sample classifier the recommended way, and its broken twins: python samples/train.py"""

import copy
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

HERE = Path(__file__).parent
EPOCHS, PATIENCE, BATCH = 80, 25, 32


class Classifier(nn.Module):
    def __init__(self, input_size=12, hidden_size=48, num_layers=2, num_classes=9):
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, num_layers, batch_first=True, dropout=0.2)
        self.fc = nn.Linear(hidden_size, num_classes)
        self.initialise(open_slice=1)

    def initialise(self, open_slice):
        """Slice 1 of input, forget, candidate, output is the forget gate."""
        for name, parameter in self.lstm.named_parameters():
            for index, part in enumerate(parameter.data.chunk(4)):
                if name.startswith("weight_ih"):
                    nn.init.xavier_uniform_(part)
                elif name.startswith("weight_hh"):
                    nn.init.orthogonal_(part)
                else:
                    part.fill_(name.startswith("bias_ih") and index == open_slice)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        _, (h_n, _) = self.lstm(packed)
        return self.fc(h_n[-1])


class PaddedClassifier(Classifier):
    def forward(self, x):
        out, _ = self.lstm(x)
        return self.fc(out[:, -1])


def train(x, lengths, y, kind=Classifier, rate=3e-3, open_slice=1):
    torch.manual_seed(0)
    model = kind()
    model.initialise(open_slice)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    validation, training = torch.randperm(len(x)).tensor_split([len(x) // 6])

    def loss(rows):
        logits = model(x[rows]) if kind is PaddedClassifier else model(x[rows], lengths[rows])
        return nn.functional.cross_entropy(logits, y[rows])

    best_loss, best_epoch, best = float("inf"), 0, None
    for epoch in range(EPOCHS):
        model.train()
        for rows in training[torch.randperm(len(training))].split(BATCH):
            optimizer.zero_grad()
            loss(rows).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        schedule.step()
        model.eval()
        if (current := loss(validation).item()) < best_loss:
            best_loss, best_epoch, best = current, epoch, copy.deepcopy(model.state_dict())
        elif epoch - best_epoch >= PATIENCE:
            break
    return best


def in_onnx_order(state):
    return {
        name: tensor.unflatten(0, (4, -1))[[0, 3, 1, 2]].flatten(0, 1) if name.startswith("lstm.") else tensor
        for name, tensor in state.items()
    }


def main():
    torch.set_num_threads(1)
    source = np.load(HERE / "japanese-vowels.npz")
    x, lengths, y = (torch.from_numpy(source[key]) for key in ("x", "lengths", "y"))
    real = (torch.arange(x.shape[1]) < lengths[:, None])[..., None]
    training = torch.from_numpy(source["split"] == 0)
    steps = x[training][real[training][..., 0]]
    scaled = torch.where(real, (x - steps.mean(0)) / steps.std(0), 0)
    raw = (1000 + 30 * scaled) * real  # as a sensor's counts might be

    for name, inputs in (("vowels", scaled), ("vowels-raw", raw)):
        held_out = {"x": inputs, "lengths": lengths, "y": y}
        np.savez_compressed(
            HERE / f"{name}.npz", **{key: v[~training].numpy() for key, v in held_out.items()}
        )

    def trained(inputs=scaled, **settings):
        return train(inputs[training], lengths[training], y[training], **settings)

    healthy = trained()
    for name, state in {
        "healthy": healthy,
        "rate-too-high": trained(rate=3.0),
        "unscaled-input": trained(raw),
        "padded-readout": trained(kind=PaddedClassifier),
        "misplaced-bias": trained(open_slice=2),
        "gate-order": in_onnx_order(healthy),
    }.items():
        torch.save(state, HERE / f"{name}.pt")


if __name__ == "__main__":
    main()
