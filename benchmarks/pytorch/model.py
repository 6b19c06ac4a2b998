"""A GPT that predicts the next ASCII character."""

import torch
from torch import Tensor, nn
from torch.nn import functional

CHARACTERS = 128
CONTEXT = 128
HEADS = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width, bias=False)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heard = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(heard.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed(x))


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, context: int = CONTEXT) -> None:
        super().__init__()
        self.characters = nn.Parameter(0.02 * torch.randn(CHARACTERS, width))
        self.places = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, on rows of `context + 1` characters."""
        x = functional.embedding(windows[:, :-1], self.characters) + self.places
        logits = self.head(self.blocks(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
