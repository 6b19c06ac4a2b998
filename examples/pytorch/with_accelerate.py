"""A CNN with BatchNorm on MNIST digits, in a loop that accelerate has prepared.

    gradnet launch -n 2 -- python examples/pytorch/with_accelerate.py

Or start it on any machine at any time, with GRADNET_COORDINATOR set. Without that it trains alone.
"""

import argparse

import mnist
import torch
from report import report
from torch.utils.data import DataLoader

from gradnet.accelerate import Accelerator


def main(epochs):
    accelerator = Accelerator()
    training, held_out = mnist.load()
    loader, evaluation = DataLoader(training, 32, shuffle=True), DataLoader(held_out, 100)
    model = mnist.network()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * len(loader))
    model, optimizer, scheduler, loader, evaluation = accelerator.prepare(
        model, optimizer, scheduler, loader, evaluation
    )

    for epoch in range(epochs):
        model.train()
        for images, labels in loader:
            accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        model.eval()
        with torch.no_grad():
            hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in evaluation]
        accuracy = torch.cat(hits).float().mean()
        accelerator.print(f"epoch {epoch + 1}: {accuracy:.1%}")

    accelerator.end_training()
    report(accelerator, model, f"held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    main(**vars(parser.parse_args()))
