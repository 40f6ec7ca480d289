"""Makes the quickstart's checkpoint: trains a classifier of noisy waveforms in torch, and prunes it to 2:4.

Writes waves.safetensors (the weights) and waves_test.safetensors (fresh inputs, and torch's answers) beside itself.
"""

from collections import OrderedDict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.ao.pruning import WeightNormSparsifier

SAMPLES, HIDDEN = 64, 256


def waves(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Sine, square, rising and falling waves of any phase and of 2 to 4 periods, with their classes."""
    phase = (torch.rand(count, 1) + (2 + 2 * torch.rand(count, 1)) * torch.linspace(0, 1, SAMPLES)) % 1
    sine = torch.sin(2 * torch.pi * phase)
    shapes, classes = (
        torch.stack([sine, sine.sign(), 2 * phase - 1, 1 - 2 * phase]),
        torch.randint(4, (count,)),
    )
    return shapes[classes, torch.arange(count)] + 0.2 * torch.randn(count, SAMPLES), classes


def train(model: nn.Module, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(steps):
        inputs, classes = waves(256)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), classes).backward()
        optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        OrderedDict(
            fc1=nn.Linear(SAMPLES, HIDDEN),
            act1=nn.ReLU(),
            fc2=nn.Linear(HIDDEN, HIDDEN),
            act2=nn.ReLU(),
            head=nn.Linear(HIDDEN, 4),
        )
    )
    train(model, 1500)
    sparsifier = WeightNormSparsifier(sparsity_level=1.0, sparse_block_shape=(1, 4), zeros_per_block=2)
    sparsifier.prepare(model, [{"tensor_fqn": "fc1.weight"}, {"tensor_fqn": "fc2.weight"}])
    sparsifier.step()
    train(model, 1000)
    sparsifier.squash_mask()

    inputs, classes = waves(256)
    model, inputs = model.bfloat16().requires_grad_(False), inputs.bfloat16()
    logits = model(inputs)
    print(f"accuracy after pruning: {(logits.argmax(1) == classes).float().mean():.1%}")
    save_file(model.state_dict(), Path(__file__).with_name("waves.safetensors"))
    save_file({"inputs": inputs, "logits": logits}, Path(__file__).with_name("waves_test.safetensors"))


if __name__ == "__main__":
    main()
