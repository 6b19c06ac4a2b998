"""`gradnet peer`."""

from rich.console import Console

from gradnet.cli.models import WorkerConfig
from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.process import ExitOnSignals
from gradnet.cli.progress import ProgressDisplay, step_line
from gradnet.logs import log_as_command
from gradnet.peer.arguments import made_up_name
from gradnet.train.job import Job
from gradnet.train.state import Learner
from gradnet.train.trainer import Report
from gradnet.train.work import Work


def main(parser: Parser, arguments: list[str]) -> int:
    config = load(parser, WorkerConfig, arguments, url=True).config
    name = config.name or made_up_name()
    log_as_command(config, "%(message)s", name)
    signals = ExitOnSignals()
    job = Job(Work.load(config), name, signals.deferred)
    if job.finished:
        return report_finished(job)
    with job.connect(config.model_copy(update={"name": name})) as peer:
        if peer.listen_url:
            print(f"listening on {peer.listen_url}", flush=True)
        with ProgressDisplay(Console(), config.progress_interval) as progress:

            def show(learner: Learner, report: Report) -> None:
                done, epochs = learner.epochs, learner.recipe.epochs
                progress.update(done / epochs, step_line(report, done, epochs))
                if learner.finished:
                    signals.ignore()  # All that is left is to save and report.

            job.train(peer, show)
    print(f"finished at {job.learner.outcome()}")
    return 0


def report_finished(job: Job) -> int:
    job.save_model()
    print(f"already finished after {int(job.learner.epochs)} epochs; more --epochs would go on")
    print(f"finished at {job.learner.outcome()}")
    return 0
