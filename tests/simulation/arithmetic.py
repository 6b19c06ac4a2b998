"""The gradients of a world, and a plain float64 reference for its results."""

import numpy as np

NAMES = "abcdefg"
_VALUES = np.random.default_rng(0).uniform(-1, 1, 4096).astype(np.float32)
_LARGEST = 3.0
_STEP = {"none": 1e-6, "fp16": 2.0**-10, "bf16": 2.0**-7, "int8": 1 / 127}
"""Between two values that a codec can send, as a fraction of the largest in their row."""


def choose_settings(random, size):
    """How a world's steps combine gradients of `size` values."""
    choose, unit = random.choice, size**0.5
    rule = choose(["fedavg"] * 10 + ["mean", "sum", "weighted_mean", "median", "trimmed_mean"])
    bound = choose([None] * 11 + [unit])
    codecs = ["fp16", "bf16", "int8"]
    if not (bound or rule in ("median", "trimmed_mean")):
        codecs += ["topk:0.06", "topk:0.06", "topk:0.25"]
    return {
        "aggregation": rule,
        "peer_weights": {"a": 2.0, "b": 0.5} if rule == "weighted_mean" else {},
        "max_peer_norm": bound,
        "gradient_clipping": choose([None, None, 0.4 * unit]),
        "compression": choose(codecs) if random.random() < 0.15 else "none",
    }


def make_gradient(random, config, name, size):
    start = random.randrange(len(_VALUES) - size)
    gradient = _VALUES[start : start + size] * random.choice([1.0, 1.0, 1.0, _LARGEST])
    if _is_sparse(config):
        return np.where(_own_places(name, size), abs(gradient), np.float32(0))
    return gradient


def check_result(config, batches, values, norm):
    """`values` are as a caller got them, and `norm` is their stated norm before clipping."""
    scale = _clip_factor(norm, config.gradient_clipping)
    values = values.astype(np.float64) / scale
    assert abs(np.linalg.norm(values) - norm) <= 1e-5 * norm, "the result is clipped by its norm"
    if _is_sparse(config):
        theirs = sum(_own_places(batch.peer.name, len(values)) for batch in batches)
        assert values.any(), "the right result: it is not empty"
        assert not values[theirs == 0].any(), "the right result: it is the contributors' alone"
        return
    rows = np.array([batch.gradient for batch in batches], np.float64)
    for row in rows if config.max_peer_norm else ():
        row *= _clip_factor(np.linalg.norm(row), config.max_peer_norm)
    factors = _factors(config, batches)
    if config.aggregation in ("median", "trimmed_mean"):
        votes = np.sort(rows[factors > 0], axis=0)
        trim = (len(votes) - 1) // 2 if config.aggregation == "median" else len(votes) // 4
        expected = votes[trim : len(votes) - trim].mean(axis=0)
    else:
        expected = factors @ rows
    # Each peer's rounding now and in its last step is half a step at most. The reducer's is one.
    allowed = (len(batches) + 1) * _STEP[config.compression] * _LARGEST * factors.sum()
    assert abs(values - expected).max() <= allowed, "the right result"


class Feedback:
    """Checks that what top-k leaves out of a peer's gradients arrives later, and only once.

    Each peer's values are positive and in places of its own. So wherever a result has a value, it
    must be all that one peer has saved up there.
    """

    def __init__(self, config):
        self._config = config
        self._least = self._most = 0.0

    def may_have_forgotten(self):
        self._least = 0.0

    def forget(self):
        self._least = self._most = 0.0

    def check(self, batches, own, values, norm):
        """Take a result that includes the batch `own`. Return whether it pays an older debt."""
        if not _is_sparse(self._config):
            return False
        scale = _clip_factor(norm, self._config.gradient_clipping)
        values, slack = values / scale, 1.01 * values.max() / scale / 127
        added = _factors(self._config, batches)[batches.index(own)] * own.gradient
        least, most = self._least + added, self._most + added
        paid = (values > 0) & _own_places(own.peer.name, len(values))
        assert (values <= most + slack)[paid].all(), "error feedback counts nothing twice"
        assert (values >= least - slack)[paid].all(), "error feedback loses nothing"
        # A small value may have been rounded to 0, and the rest of a spike is clipped with it.
        self._least = np.where(paid | (least <= slack) | (scale < 0.25), 0.0, least)
        self._most = np.where(paid, 0.0, most)
        return bool((values > added + slack)[paid].any())


def _factors(config, batches):
    if config.aggregation == "sum":
        return np.ones(len(batches))
    weights = np.array([batch.weight for batch in batches])
    if config.aggregation != "fedavg":
        weights = (weights > 0) * np.array(
            [config.peer_weights.get(b.peer.name, 1) for b in batches]
        )
    return weights / weights.sum()


def _clip_factor(norm, bound):
    return bound / norm if bound and norm > bound else 1.0


def _is_sparse(config):
    return config.compression.startswith("topk")


def _own_places(name, size):
    return np.arange(size) % len(NAMES) == NAMES.index(name)
