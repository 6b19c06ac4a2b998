import pytest
import torch

from tests.clients.support import HANG, common_report

pytestmark = pytest.mark.timeout(HANG)


def test_it_learns_and_a_new_run_goes_on_from_its_checkpoint(launch, tmp_path):
    path = tmp_path / "run.pt"
    first = common_report(launch("plain_loop.py", "--epochs=1", "--checkpoint", path), peers=2)
    resumed = launch("plain_loop.py", "--checkpoint", path)
    second = common_report(resumed, peers=2)

    assert resumed.stdout.count(f"resuming from step {first.step}\n") == 2
    assert "epoch 1:" not in resumed.stdout
    assert first.score >= 85
    assert second.score >= 92
    assert second.model != first.model

    assert list(tmp_path.iterdir()) == [path]
    saved = torch.load(path)
    assert saved["optimizer"]["param_groups"][0]["lr"] == pytest.approx(3e-3 * 0.99**second.step)
    assert {state["step"].item() for state in saved["optimizer"]["state"].values()} == {second.step}
    assert saved["model"]["0.1.num_batches_tracked"].dtype == torch.int64
    assert saved["model"]["0.1.running_mean"].all()
