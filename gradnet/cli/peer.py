"""`gradnet peer`."""

from rich.console import Console

from gradnet.cli.models import WorkerConfig
from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.process import ExitOnSignals
from gradnet.cli.progress import ProgressDisplay, step_line
from gradnet.logs import log_as_command
from gradnet.peer.arguments import made_up_name
from gradnet.settings.values import Address
from gradnet.train.learner import Learner
from gradnet.train.trainer import StepReport
from gradnet.train.training_loop import TrainingLoop
from gradnet.train.workload import Workload


def main(parser: Parser, arguments: list[str]) -> int:
    config = load(parser, WorkerConfig, arguments, url=True).config
    name = config.name or made_up_name()
    log_as_command(config, "%(message)s", name)
    signals = ExitOnSignals()
    training = TrainingLoop(Workload.load(config), name, signals.deferred)
    if training.finished:
        return report_finished(training)
    with training.connect(config.model_copy(update={"name": name})) as peer:
        if isinstance(config.listen, Address):
            print(f"listening on {peer.listen_url}", flush=True)
        with ProgressDisplay(Console(), config.progress_interval) as progress:

            def show(learner: Learner, report: StepReport) -> None:
                done, epochs = learner.epochs, learner.recipe.epochs
                progress.update(done / epochs, step_line(report, done, epochs))
                if learner.finished:
                    signals.ignore()  # Only saving the model remains, so let it finish.

            training.train(peer, show)
    print(f"finished at {training.learner.outcome()}")
    return 0


def report_finished(training: TrainingLoop) -> int:
    training.save_model()
    epochs = int(training.learner.epochs)
    print(f"already finished after {epochs} epochs; more --epochs would go on")
    print(f"finished at {training.learner.outcome()}")
    return 0
