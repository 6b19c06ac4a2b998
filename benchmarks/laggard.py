"""A peer that hands in nothing and only downloads results. When it is too late, it joins anew."""

import contextlib
import sys
import time

import gradnet
from benchmarks.worker import JOB

if __name__ == "__main__":
    while True:
        with (
            contextlib.suppress(gradnet.OutOfStepError, gradnet.DisconnectedError),
            gradnet.connect(sys.argv[1], job=JOB, from_step="latest") as peer,
            peer.away(),
        ):
            print("joined", flush=True)
            while True:
                for _ in peer.missed():
                    pass
                time.sleep(0.01)
