"""A forked child can use a model, whatever the parent's other threads were doing."""

import os
import signal
import threading

import numpy as np
import pytest

import pulsenn

MODEL_PATH = os.path.join(os.path.dirname(__file__), "../../examples/denoise/model.onnx")
DEADLOCK_TIMEOUT_SECONDS = 120


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("threads", [1, 2])
def test_child_runs_while_the_parent_plans(threads: int) -> None:
    noisy = np.random.default_rng(0).normal(0, 0.1, (1, 8000)).astype(np.float32)
    expected = pulsenn.load(MODEL_PATH).run({"noisy": noisy})["clean"]
    models, is_done = [pulsenn.load(MODEL_PATH, threads=threads)], threading.Event()

    def plan_new_models() -> None:
        while not is_done.is_set():
            models[0] = pulsenn.load(MODEL_PATH, threads=threads)
            models[0].run({"noisy": noisy})

    planner = threading.Thread(target=plan_new_models)
    planner.start()
    try:
        for _ in range(20):
            if (pid := os.fork()) == 0:
                status = 1
                try:
                    signal.alarm(DEADLOCK_TIMEOUT_SECONDS)
                    actual = models.pop().run({"noisy": noisy})["clean"]
                    status = int(not np.array_equal(actual, expected))
                finally:
                    os._exit(status)
            assert os.waitpid(pid, 0)[1] == 0
    finally:
        is_done.set()
        planner.join()
