import numpy as np
import pytest
from autograd.tracer import getval

import gradnet
from tests.train.support import assert_matches_finite_differences, compiled, linear

VALUES = np.float32([[-2.5, -0.3, 0.0, 1e-9, 0.5, 1.7, 3e7]])
LOGITS = np.float32([0.0, 1.0, -1.0, 2.0, -np.inf])


class Probe:
    """Runs one operation on a parameter that starts as `values`."""

    def __init__(self, operation, values, **settings):
        def model(net, x):
            out = getattr(net, operation)(net.param("p", values.shape, init=0) + values)
            self.forward = getval(out)
            return out

        config = gradnet.DiffCompilerConfig(grad_clip=None, **settings)
        self.model = gradnet.compile_model(model, config, outputs=values.shape[1], loss="mse")
        self.values, self.params = values, self.model.init(values)

    def train(self, seed=0):
        """The outputs, the gradient that reached them, and the one that was passed on."""
        _, gradients = self.model(
            self.params, self.values, np.full(self.values.shape, 5), seed=seed
        )
        return self.forward, 2 * (self.forward - 5) / self.values.size, gradients["p"]

    def predict(self):
        return self.model.predict(self.params, self.values)


@pytest.mark.parametrize(
    ("operation", "hard", "soft", "slope"),
    [
        ("round", [-2, 0, 0, 0, 0, 2, 3e7], VALUES, 1),
        ("sign", [-1, -1, 1, 1, 1, 1, 1], np.tanh(VALUES), 1 - np.tanh(VALUES) ** 2),
    ],
)
@pytest.mark.parametrize("straight_through", [True, False])
def test_round_and_sign_go_back_through_their_surrogates(
    operation, hard, soft, slope, straight_through
):
    probe = Probe(operation, VALUES, straight_through=straight_through)
    forward, arriving, passed = probe.train()
    np.testing.assert_array_equal(forward, [hard] if straight_through else soft)
    np.testing.assert_allclose(passed, arriving * slope, rtol=1e-4)
    np.testing.assert_array_equal(probe.predict(), [hard])
    assert forward.dtype == np.float32


def test_a_choice_is_one_hot_forward_and_the_softmax_going_back():
    logits = np.tile(LOGITS, (50, 1))
    hard, arriving, passed = Probe("choice", logits, gumbel_temperature=0.5).train()
    soft, _, _ = Probe("choice", logits, gumbel_temperature=0.5, straight_through=False).train()
    np.testing.assert_array_equal(hard, np.eye(5, dtype=np.float32)[soft.argmax(1)], strict=True)
    expected = soft * (arriving - (arriving * soft).sum(axis=1, keepdims=True)) / 0.5
    np.testing.assert_allclose(passed, expected, atol=1e-7)


@pytest.mark.parametrize("temperature", [0.1, 1, 10])
def test_choices_follow_the_softmax_of_the_logits(temperature):
    probe = Probe("choice", np.tile(LOGITS, (4000, 1)), gumbel_temperature=temperature)
    expected = np.exp(LOGITS) / np.exp(LOGITS).sum()
    draws = np.concatenate([probe.train(seed)[0] for seed in range(10)])
    np.testing.assert_allclose(draws.mean(axis=0), expected, atol=0.01)


def test_noise_follows_the_seed_and_predict_takes_the_likeliest():
    probe = Probe("choice", np.tile(LOGITS, (200, 1)))
    draws = [probe.train(seed)[0].tobytes() for seed in (1, 1, 2, None, None)]
    assert draws[0] == draws[1]
    assert len(set(draws)) == 4
    assert (probe.predict() == [0, 0, 0, 1, 0]).all()


def test_two_choices_in_one_call_draw_different_noise():
    same = []

    def model(net, x):
        same.append(np.array_equal(net.block(net.choice, x), net.block(net.choice, x)))
        return linear(net, x)

    model, x = compiled(model), np.zeros((100, 5))
    model(model.init(x), x, np.zeros(100), seed=0)
    assert not same[-1]


@pytest.mark.parametrize("operation", ["round", "sign", "choice"])
def test_without_straight_through_gradients_match_finite_differences(operation):
    def model(net, x):
        return linear(net, getattr(net, operation)(x @ net.param("in", (5, 4))))

    assert_matches_finite_differences(
        compiled(model, straight_through=False, gumbel_temperature=0.7)
    )
