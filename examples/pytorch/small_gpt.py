"""A small GPT on streamed text, with Muon for its matrices and AdamW for the rest.

    gradnet launch -n 2 -- python examples/pytorch/small_gpt.py

Name text files after the command, or it trains on the sources of Python's `email` package. Each
file is a shard, and the last is held out. Muon needs PyTorch 2.9 or later.
"""

import argparse
import email
import math
from pathlib import Path

import torch
from report import report
from torch import nn
from torch.nn.functional import cross_entropy

from gradnet.torch import DistributedOptimizer, LeaseLoader

CONTEXT, WIDTH, WARM_UP = 64, 64, 10


class GPT(nn.Module):
    """It predicts the next byte."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text):
        """The mean loss for each byte, on rows of `CONTEXT` + 1 bytes."""
        hidden = self.tokens(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return cross_entropy(self.head(hidden).transpose(1, 2), text[:, 1:])


def read(path):
    with open(path, "rb") as file:
        while len(piece := file.read(CONTEXT + 1)) > CONTEXT:
            yield torch.tensor(list(piece))


@torch.no_grad()
def loss_on(model, rows):
    loss = model.eval()(rows)
    model.train()
    return loss


def main(files, steps):
    *shards, last = files or sorted(Path(email.__file__).parent.glob("*.py"))
    held_out, model = torch.stack(list(read(last))), GPT()
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if p not in set(matrices)]
    muon, adamw = torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=5e-3)

    def rate(step):
        return min((step + 1) / WARM_UP, (1 + math.cos(math.pi * step / steps)) / 2)

    with DistributedOptimizer([muon, adamw], model, max_grad_norm=1.0) as optimizer:
        optimizer.track(scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, rate))
        torch.manual_seed(optimizer.seed)  # Each peer has dropout masks of its own.
        loader = LeaseLoader(optimizer, shards, 16, read=read)

        while optimizer.global_step < steps:
            for text in loader:
                optimizer.zero_grad()
                (loss := model(text)).backward()
                optimizer.step(weight=len(text) * CONTEXT, scalars={"loss": loss})
                if optimizer.global_step % 20 == 0:
                    # Each peer evaluates some rows of its own choice, and all learn the mean.
                    rows = held_out[torch.randperm(len(held_out))[:32]]
                    means = optimizer.average({"loss": loss_on(model, rows)}, weight=len(rows))
                    if optimizer.is_leader:
                        print(
                            f"step {optimizer.global_step}: loss {optimizer.scalars['loss']:.2f}, "
                            f"held out {means['loss']:.2f}"
                        )
                if optimizer.global_step >= steps:
                    break

    report(optimizer, model, f"held-out loss {loss_on(model, held_out):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*", type=Path, help="two or more")
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
