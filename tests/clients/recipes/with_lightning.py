"""A CNN with BatchNorm on MNIST digits, trained by Lightning.

It is the example of release 0.1.0, whose users have copied it. To Lightning, each peer is a job of
its own on one device.
"""

import argparse

import lightning
import mnist
import torch
from report import report
from torch.utils.data import DataLoader

from gradnet.torch import DistributedOptimizer, LeaseSampler


class Classifier(lightning.LightningModule):
    def __init__(self, training, epochs):
        super().__init__()
        self.network = mnist.network()
        self.dataset = training
        self.epochs = epochs

    def configure_optimizers(self):
        adamw = torch.optim.AdamW(self.parameters(), lr=3e-3)
        # Lightning's gradient_clip_val would clip this peer's gradient. This clips the group's.
        self.peer = DistributedOptimizer(adamw, self, max_grad_norm=1.0)
        # Lightning would step a scheduler by its own count, so it isn't told of this one.
        self.peer.track(scheduler=torch.optim.lr_scheduler.ExponentialLR(self.peer, gamma=0.99))
        return self.peer

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_sampler=LeaseSampler(self.peer, self.dataset, 32))

    def training_step(self, batch):
        images, labels = batch
        self.peer.add_weight(len(labels))
        return torch.nn.functional.cross_entropy(self.network(images), labels)

    def on_train_epoch_end(self):
        # Lightning counts this peer's passes and steps. A late joiner has made fewer than the run.
        self.trainer.should_stop = self.peer.epoch >= self.epochs

    def on_train_end(self):
        self.peer.close()


def main(epochs):
    training, held_out = mnist.load()
    model = Classifier(training, epochs)
    trainer = lightning.Trainer(
        devices=1,
        max_epochs=-1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model)
    report(model.peer, model, f"held-out accuracy {mnist.accuracy(model.network, held_out):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    main(**vars(parser.parse_args()))
