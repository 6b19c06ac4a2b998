"""Bytes that change on the way cost a retry: never a wrong result, a fork or an error."""

import asyncio
import itertools

import numpy as np
import pytest

import gradnet
from gradnet.protocol.wire import DamagedError, Decoder, Encoder
from gradnet.transport.headers import StreamHeader
from tests.faults.flipping import Flipper
from tests.protocol.test_wire import MESSAGES
from tests.support.group import INLINE, STREAMED, assert_mean, assert_one_answer, full, noise, step

LARGE = 50_000  # Too many values for a control message, and enough for several shares.
BOUND = 5.0


def test_every_flipped_bit_of_every_message_is_noticed():
    for message in MESSAGES:
        sealed = Encoder().seal(message)
        assert Decoder().unseal(sealed) == message
        for bit in range(8 * len(sealed)):
            spoilt = bytearray(sealed)
            spoilt[bit // 8] ^= 1 << bit % 8
            try:
                survivor = Decoder().unseal(bytes(spoilt))
            except DamagedError:
                continue
            assert survivor == message  # Only a refusal is taken without its check.


def test_a_message_that_is_lost_or_repeated_is_noticed():
    first, second = map(Encoder().seal, MESSAGES[:2])
    with pytest.raises(DamagedError):
        Decoder().unseal(second)
    decoder = Decoder()
    decoder.unseal(first)
    with pytest.raises(DamagedError):
        decoder.unseal(first)


@pytest.mark.parametrize("stream", ["control", "replies"])
@pytest.mark.parametrize("after", [0, 1, 30, 2 * INLINE])
async def test_a_damaged_message_costs_nobody_a_batch(group, join, relay, stream, after):
    hub, a = await group("a", gradient_clipping=1000, timeout="1h", heartbeat_timeout="1h")
    link = relay(hub.url)
    peers, gradients = [a, await join(link.url, "b")], [noise(INLINE, seed) for seed in range(2)]
    await step(peers, gradients)
    damage = link.damage(stream, after)
    for _ in range(2):
        results = await step(peers, gradients)
        assert_one_answer(results)
        assert_mean(results[1], gradients)
    assert (damage.hits, hub.stats()["lost_peers"]) == (1, 0)


@pytest.mark.parametrize("home", ["coordinator", "peer"])
@pytest.mark.parametrize("becomes", [np.nan, 3e37], ids=["nan", "large"])
async def test_a_damaged_upload_is_sent_again_whatever_it_has_become(site, home, becomes):
    site = await site()
    if home == "peer":
        link = (await site.wired(site.peer, "a")).front
        await site.peer("b", listen=None)
    else:
        await site.peer("a", listen=None)
        await site.peer("b", (link := site.relay(site.hub.url)).url, listen=None)
    await site.step()
    # Inverting the highest byte of a value turns it into `becomes`.
    sound = (np.float32(becomes).view(np.uint32) ^ np.uint32(0xFF << 24)).view(np.float32)
    damage = link.damage("upload", len(StreamHeader(0).pack()) + 4003)
    gradients = [full(STREAMED, 1), full(STREAMED, sound)]
    results = await step(site.peers, gradients)
    assert_one_answer(results)
    assert_mean(results[0], gradients)
    assert (results[0].contributors, damage.hits, site.hub.stats()["retries"]) == (["a", "b"], 1, 1)


class Model:
    def __init__(self):
        self.load_state_dict({"small": np.zeros(100), "large": np.zeros(LARGE)})

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        self.weights = {key: np.array(value) for key, value in state.items()}


def batch_of(name, step):
    """A peer's gradient and weight. In one step of three it is small enough for a message."""
    seed = (step, *name.encode())
    large = noise(LARGE, seed) if step % 3 else None
    return {"small": noise(100, seed), "large": large}, 1 + sum(seed) % 5


class Audit:
    """Checks each result against float64, and against what the other peers got for that step."""

    def __init__(self):
        self._answers = {}

    def check(self, result, model):
        answer = (result.digest, [w.tobytes() for w in model.weights.values()])
        assert self._answers.setdefault(result.step, answer) == answer
        if result.skipped:
            return
        gradients, weights = zip(
            *(batch_of(n, result.step) for n in result.contributors), strict=True
        )
        means = {
            key: np.average(np.float64([each[key] for each in gradients]), 0, weights)
            for key, value in gradients[0].items()
            if value is not None
        }
        norm = np.linalg.norm(np.concatenate(list(means.values())))
        for key, mean in means.items():
            np.testing.assert_allclose(
                result.gradients[key], mean * min(1, BOUND / norm), atol=1e-6
            )
        assert result.weight == sum(weights)
        assert result.grad_norm == pytest.approx(norm)
        assert result.scalars == pytest.approx({"weight": np.average(weights, 0, weights)})


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("flips", "encrypted"),
    [
        (40, False),
        pytest.param(1000, False, marks=pytest.mark.slow),
        pytest.param(50, True, marks=pytest.mark.slow),
    ],
)
async def test_bits_that_flip_anywhere_change_no_result(site, flips, encrypted):
    """Peers listen, dial out, go away, and keep joining, so that every kind of request is made."""
    limits = {"heartbeat_timeout": 2, "timeout": 4, "handshake_timeout": 2, "bandwidth": "1Gbit"}
    site = await site(gradient_clipping=BOUND, tls_self_signed=encrypted, token="secret", **limits)
    options = site.options | {"bandwidth": "1Gbit", "handshake_timeout": 2, "connect_timeout": 60}
    if encrypted:
        options["tls_fingerprint"] = site.hub.server.tls.fingerprint
    audit, over = Audit(), asyncio.Event()

    async def train(flipper, name, listens, upgrades, steps=np.inf):
        model, joined = Model(), []
        back = await flipper.relay(lambda: site.hub.url, upgrades)
        front = await flipper.relay(lambda: joined[0].listen_url)
        more = {"listen": "127.0.0.1:0", "advertise": front} if listens else {}
        url = f"{'https' if encrypted else 'http'}://{back}"
        async with gradnet.connect_async(url, name=name, state=model, **options, **more) as peer:
            joined.append(peer)
            while steps > 0 and not over.is_set():
                gradients, weight = batch_of(name, peer.step + 1)
                first = await peer.aggregate(gradients, weight=weight, scalars={"weight": weight})
                for result in [first, *await peer.missed()]:
                    for key, gradient in {} if result.skipped else result.gradients.items():
                        model.weights[key] -= 0 if gradient is None else gradient
                    audit.check(result, model)
                steps -= first.included

    async def come_and_go(flipper):
        for number in itertools.takewhile(lambda _: flipper.flips.total() < flips, range(10_000)):
            flipper.next_round()
            await train(flipper, f"joiner-{number}", False, number % 2, steps=2)
        over.set()

    async with Flipper(seed=flips) as flipper:
        await asyncio.gather(
            train(flipper, "a", listens=True, upgrades=True),
            train(flipper, "b", listens=True, upgrades=False),
            train(flipper, "c", listens=False, upgrades=False),
            come_and_go(flipper),
        )
    if flips == 1000:
        kinds = "handshake control replies upload download share fetch donation state"
        assert all(flipper.flips[kind] >= 10 for kind in kinds.split()), flipper.flips
