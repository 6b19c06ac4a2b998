"""A network that learns which operation each of its layers uses, with a training loop of its own.

    gradnet launch -n 3 -- python examples/operation_search.py

Each layer has a logit for each operation, and `net.choice` draws one for every sample. The digits
(E. Alpaydin and C. Kaynak, UCI, CC BY 4.0) come from scikit-learn: `pip install scikit-learn`.
"""

import autograd.numpy as np
from sklearn.datasets import load_digits

import gradnet

LAYERS = 3
WIDTH = 48
STEPS = 300
BATCH = 32
OPERATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "abs": np.abs,
    "off": lambda x: 0 * x,
}


def model(net, x):
    for i in range(LAYERS):
        x = net.block(layer, net, x, i)
    return x @ net.param("head", (WIDTH, net.outputs))


def layer(net, x, i):
    x = x @ net.param(f"w{i}", (x.shape[1], WIDTH)) + net.param(f"b{i}", WIDTH)
    logits = np.tile(net.param(f"logits{i}", len(OPERATIONS)), (len(x), 1))
    chosen = net.choice(logits)  # A one-hot row for each sample.
    return sum(chosen[:, k, None] * f(x) for k, f in enumerate(OPERATIONS.values()))


def train(compiled, params, x, y):
    velocity = dict.fromkeys(params, 0)
    with gradnet.connect() as peer:
        rng = np.random.default_rng(list(peer.name.encode()))
        while peer.step < STEPS:
            batch = rng.choice(len(x), BATCH)
            _, gradients = compiled(params, x[batch], y[batch], seed=rng.integers(2**63))
            for result in [peer.aggregate(gradients, weight=BATCH), *peer.missed()]:
                if result.skipped or result.step > STEPS:
                    continue
                for name, gradient in result.gradients.items():
                    lr = 0.4 if name.startswith("logits") else 0.03
                    velocity[name] = 0.9 * velocity[name] + gradient
                    params[name] -= lr * (1 - result.step / STEPS) * velocity[name]


def main():
    x, y = load_digits(return_X_y=True)
    x = (x - x.mean(axis=0)) / 16
    held_out = np.arange(len(x)) % 5 == 0
    compiled = gradnet.compile_model(model, outputs=10)
    params = compiled.init(x, seed=0)  # The same on every peer.
    train(compiled, params, x[~held_out], y[~held_out])

    for i in range(LAYERS):
        odds = np.exp(params[f"logits{i}"])
        name = list(OPERATIONS)[odds.argmax()]
        print(f"layer {i}: {name}, with probability {odds.max() / odds.sum():.2f}")
    correct = compiled.predict(params, x[held_out]).argmax(axis=1) == y[held_out]
    print(f"held-out accuracy {correct.mean():.1%}")


if __name__ == "__main__":
    main()
