import os

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from gradnet.lightning import GradnetStrategy
from tests.clients.scripts.common import Network, Rows, Stream, die_if


class Classifier(lightning.LightningModule):
    def __init__(self, network, schedule):
        super().__init__()
        self.network, self.schedule = network, schedule
        self.recall = torchmetrics.Recall("binary")
        self.norms = []

    def training_step(self, batch):
        loss = self.network(**batch)["loss"]
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        outputs = self.network(**batch)
        self.recall(outputs["logits"].argmax(1), batch["labels"])
        self.log_dict({"held_out": outputs["loss"], "recall": self.recall})

    def on_before_optimizer_step(self, optimizer):
        if gradients := [p.grad for p in self.parameters() if p.grad is not None]:
            self.norms.append(torch.nn.utils.get_total_norm(gradients).item())

    def configure_optimizers(self):
        adam = torch.optim.AdamW(self.parameters(), 0.05)
        if self.schedule == "sized":
            steps = self.trainer.estimated_stepping_batches
            scheduler = lr_scheduler.LinearLR(adam, 1.0, 0.0, steps)
        elif self.schedule == "plateau":
            scheduler = lr_scheduler.ReduceLROnPlateau(adam, patience=0)
        else:
            scheduler = lr_scheduler.ExponentialLR(adam, 0.9)
        interval = "step" if self.schedule in ("sized", "step") else "epoch"
        config = {"scheduler": scheduler, "interval": interval, "monitor": "held_out"}
        return {"optimizer": adam, "lr_scheduler": config}


class Collecting(Classifier):
    """Its figure comes from what `validation_step` has put aside."""

    def on_validation_epoch_start(self):
        self.losses = []

    def validation_step(self, batch):
        self.losses.append(self.network(**batch)["loss"])

    def on_validation_epoch_end(self):
        self.log("held_out", torch.stack(self.losses).median())


class InTurns(Classifier):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.network(**batch)["loss"])
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.network.layers[n].parameters(), 0.05) for n in (0, 2)]


class Counting(lightning.Callback):
    """It has a state of its own, and can kill its process."""

    def __init__(self, dies_at):
        self.dies_at, self.validations = dies_at, 0

    def on_train_batch_start(self, trainer, *_):
        die_if(trainer.global_step == self.dies_at)

    def on_validation_start(self, trainer, _):
        self.validations += not trainer.sanity_checking

    def state_dict(self):
        return {"validations": self.validations}

    def load_state_dict(self, state):
        self.validations = state["validations"]


def classify(
    folder,
    batch,
    *,
    kind=Classifier,
    schedule="epoch",
    seed=0,
    dropout=0.0,
    stream=False,
    shuffle=False,
    patience=None,
    resume=None,
    dies_at=None,
    scaler=None,
    saving={},  # noqa: B006
    environment={},  # noqa: B006
    peer={},  # noqa: B006
    **settings,
):
    os.environ.update(environment)
    model, counting = kind(Network(seed, dropout), schedule), Counting(dies_at)
    checkpoints = ModelCheckpoint(**saving)
    stopping = [EarlyStopping("held_out", patience=patience)] if patience else []
    if scaler:
        scaler = torch.amp.GradScaler("cpu", init_scale=scaler)
        settings["plugins"] = MixedPrecision("16-mixed", "cpu", scaler)
    trainer = lightning.Trainer(
        strategy=GradnetStrategy(**peer),
        logger=CSVLogger(folder, flush_logs_every_n_steps=1),
        callbacks=[checkpoints, counting, LearningRateMonitor(), *stopping],
        log_every_n_steps=1,
        **settings,
    )
    training = DataLoader(Stream() if stream else Rows(), batch, shuffle=shuffle or None)
    held_out = DataLoader(Rows(22, seed=1, flipped=bool(patience)), 4)
    trainer.fit(model, training, held_out, ckpt_path=resume)
    return model.network.report(
        step=trainer.global_step,
        epoch=trainer.current_epoch,
        norms=model.norms,
        validations=counting.validations,
        best=checkpoints.best_model_path,
        metrics={name: value.item() for name, value in trainer.callback_metrics.items()},
    )
