"""accelerate and Lightning each read one batch ahead of the loop."""

# ruff: noqa: F811
import accelerate
import lightning
import pytest

from tests.pytorch.counting import counter, hub  # noqa: F401
from tests.pytorch.test_held_batch import WORKERS, Witness

pytestmark = pytest.mark.parametrize("loading", [{}, WORKERS], ids=["plain", "workers"])


@pytest.mark.parametrize("skipped", [set(), {0, 4, 10}], ids=str)
def test_accelerate(hub, counter, loading, skipped):
    witness = Witness(a := counter(hub, size=10, loading=loading))
    loader = accelerate.Accelerator(cpu=True).prepare(a.loader)
    while not a.optimizer.epoch:
        for number, rows in enumerate(loader):
            if number in skipped:
                witness.skip(rows)
                continue
            witness.step(rows)
    witness.check(hub)


@pytest.mark.parametrize("skipped", [set(), {0, 4, 10}], ids=str)
def test_lightning(hub, counter, loading, skipped):
    witness = Witness(a := counter(hub, size=10, loading=loading))

    class Module(lightning.LightningModule):
        automatic_optimization = False

        def configure_optimizers(self):
            return a.optimizer

        def training_step(self, rows, number):
            (witness.skip if number in skipped else witness.step)(rows)

        def on_train_epoch_end(self):
            self.trainer.should_stop = a.optimizer.epoch >= 1

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=-1, **quiet).fit(Module(), a.loader)
    assert a.optimizer.epoch == 1
    witness.check(hub)
