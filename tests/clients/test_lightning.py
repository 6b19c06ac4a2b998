import pytest

from tests.clients.support import HANG, common_report, weights_of

pytestmark = pytest.mark.timeout(HANG)


def test_it_learns(launch):
    assert common_report(launch("with_lightning.py"), peers=2).score >= 92


def test_a_late_joiner_stops_with_the_run_and_no_digit_is_lost(replace_a_peer):
    report, records = replace_a_peer("with_lightning.py", "--epochs=2")
    assert report.score >= 90
    assert min(weights_of("joiner", records)) > 2
    assert sum(record["weight"] for record in records) == 2 * 4000
