"""The parameter shapes of the models that the step benchmark times."""

import torch
from torch import Tensor

Shapes = list[tuple[int, ...]]


def _resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # with its batch norm

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(channels, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def _gpt2(width: int = 768) -> Shapes:
    def dense(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    norm: Shapes = [(width,), (width,)]
    attention = norm + dense(width, 3 * width) + dense(width, width)
    feed_forward = norm + dense(width, 4 * width) + dense(4 * width, width)
    return [(50257, width), (1024, width), *(attention + feed_forward) * 12, *norm]


MODELS: dict[str, Shapes] = {
    "linear": [(1, 100), (1,)],
    "lora": [(8, 768), (768, 8)] * 192,
    "resnet50": _resnet50(),
    "gpt2": _gpt2(),
}


def random_tensors(
    shapes: Shapes, device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Weights and gradients, the same at every call."""
    generator = torch.Generator(device).manual_seed(0)

    def draw() -> list[Tensor]:
        return [
            torch.randn(size, device=device, dtype=dtype, generator=generator) for size in shapes
        ]

    return [0.02 * weight for weight in draw()], draw()
