"""The GRU of older Keras models and of ONNX's default, which PyTorch does not have."""

from typing import Any

from torch import nn


class ResetBeforeGRU(nn.GRU):
    """Holds the weights of a GRU that applies its reset gate before the recurrent matmul.

    Its equations are in `measure.equations`, so it runs only while calls are being replayed.
    """

    lstmdoctor_variant = "reset-before"

    def forward(self, input: Any, hx: Any = None) -> Any:
        raise NotImplementedError("PyTorch has no kernel for a GRU that resets before the matmul")
