from tests.pytorch.conftest import _one_thread_for_each_peer, learner, team  # noqa: F401
