import pytest

from tests.clients.support import HANG, common_report

pytestmark = pytest.mark.timeout(HANG)


def test_the_gpt_learns_and_one_peer_logs(launch):
    run = launch("small_gpt.py", "--steps=40")
    report = common_report(run, peers=2)
    assert (report.step, run.stdout.count("step 20: loss")) == (40, 1)
    assert report.score < 3.6  # An untrained model has 5.5.


def test_the_gan_finds_the_ring(launch):
    run = launch("gan.py", "--steps=1500")
    report = common_report(run, peers=2)
    assert (report.step, run.stdout.count("step 500: critic")) == (1500, 1)
    assert report.score < 0.6  # An untrained generator has 1.8.
