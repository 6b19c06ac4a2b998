"""A GAN that learns to draw points on a ring: two optimizers in one wrapper, stepped in turn.

gradnet launch -n 2 -- python examples/pytorch/gan.py
"""

import argparse
import math

import torch
from report import report
from torch import nn
from torch.nn.functional import softplus

from gradnet.torch import DistributedOptimizer

BATCH, NOISE = 128, 8


def network(inputs, outputs):
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def real_points():
    angles = 2 * math.pi * torch.rand(BATCH)
    return 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(BATCH, 2)


def main(steps):
    critic, generator = network(2, 1), network(NOISE, 2)
    for_critic = torch.optim.Adam(critic.parameters(), 2e-3, betas=(0.5, 0.999))
    for_generator = torch.optim.Adam(generator.parameters(), 5e-4, betas=(0.5, 0.999))

    with DistributedOptimizer([for_critic, for_generator], [critic, generator]) as optimizer:
        torch.manual_seed(optimizer.seed)  # Each peer draws points of its own.
        while optimizer.global_step < steps:  # Each of the two turns is a step of the run.
            fake = generator(torch.randn(BATCH, NOISE))

            for_critic.zero_grad()
            loss = (softplus(critic(fake.detach())) + softplus(-critic(real_points()))).mean()
            loss.backward()
            optimizer.step(only=for_critic, weight=BATCH, scalars={"critic": loss})

            for_generator.zero_grad()
            loss = softplus(-critic(fake)).mean()
            loss.backward()
            optimizer.step(only=for_generator, weight=BATCH, scalars={"generator": loss})

            if optimizer.is_leader and optimizer.global_step % 500 == 0:
                losses = ", ".join(f"{name} {mean:.2f}" for name, mean in optimizer.scalars.items())
                print(f"step {optimizer.global_step}: {losses}")

    torch.manual_seed(0)
    distance = (generator(torch.randn(1000, NOISE)).norm(dim=1) - 2).abs().mean()
    report(optimizer, generator, f"held-out distance {distance:.3f} from the ring")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    main(**vars(parser.parse_args()))
