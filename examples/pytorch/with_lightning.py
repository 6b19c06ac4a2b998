"""A CNN with BatchNorm on MNIST digits, trained by Lightning.

    gradnet launch -n 2 -- python examples/pytorch/with_lightning.py

Or start it on any machine at any time, with GRADNET_COORDINATOR set. Without that it trains alone.
"""

import argparse

import lightning
import mnist
import torch
from report import report
from torch.utils.data import DataLoader

import gradnet.lightning


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = mnist.network()

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.network(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        adamw = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(adamw, 1e-2, total_steps=steps)
        return {"optimizer": adamw, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main(epochs, out):
    training, held_out = mnist.load()
    model = Classifier()
    trainer = lightning.Trainer(
        strategy=gradnet.lightning.GradnetStrategy(),
        devices=1,
        max_epochs=epochs,
        gradient_clip_val=1.0,
        default_root_dir=out,
    )
    trainer.fit(model, DataLoader(training, 32, shuffle=True), DataLoader(held_out, 100))
    report(trainer, model, f"held-out accuracy {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", default=".", help="where lightning_logs goes")
    main(**vars(parser.parse_args()))
