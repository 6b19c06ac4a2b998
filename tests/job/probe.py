"""A linear model that tests can watch and steer, through files in the working directory."""

import os
import time
from pathlib import Path

import numpy


def model(net, x):
    weights = net.param("w", (x.shape[1], net.outputs), init=0)
    if not isinstance(weights, numpy.ndarray):  # A gradient is being computed.
        name = os.environ.get("GRADNET_NAME")
        if name:
            with open(f"rows-{name}", "a") as seen:
                print(*x[:, 0].tolist(), file=seen)
            if Path("slow").exists():
                time.sleep(0.2)
            if Path(f"crash-{name}").exists():
                Path(f"crash-{name}").unlink()
                os._exit(9)
        if Path("poison").exists():
            x = numpy.where(x[:, :1] > 1.7, numpy.nan, x)
    return x @ weights + net.param("b", net.outputs)


# Keeps a worker from starting.
while Path(f"stall-{os.environ.get('GRADNET_NAME')}").exists():
    time.sleep(0.02)
