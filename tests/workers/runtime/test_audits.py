"""A real worker whose kernel, and then whose device, goes wrong after it has loaded."""

import json
import sys

import numpy as np
import pytest

from tests.support.encoders import TINY_TEXTS, save_tiny_embedder, stock_model
from tests.support.scrapes import Scrape
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_a_worker_retreats_from_a_bad_kernel_and_exits_from_a_bad_device(stack, client, tmp_path):
    model = save_tiny_embedder(tmp_path)
    flags = ["--embed", model, "--name", "tiny", "--dtype", "float32", "--device", "cpu", "--metrics-port", 0]
    worker = stack.ready(
        stack.spawn([sys.executable, "-m", "tests.support.faulty_encoder", "worker", *flags])
    )
    assert Scrape(worker.metrics_url)("audits_total") == 0
    healthy = client.embed(TINY_TEXTS, truncate=True).result(60)

    (stack.folder / "bad-kernel").touch()
    redone = client.embed(TINY_TEXTS, truncate=True).result(60)
    np.testing.assert_allclose(redone.vectors, stock_model(model).encode(TINY_TEXTS), atol=1e-4)
    assert redone.usage == healthy.usage
    scrape = Scrape(worker.metrics_url)
    assert (scrape("audits_total", result="passed"), scrape("audits_total", result="failed")) == (2, 1)
    assert scrape("batch_size_sum") == 2 * len(TINY_TEXTS)
    assert worker.log.count("failed an audit") == 1
    wait_until(lambda: any(w.failed_audits and w.engine.startswith("padded") for w in stack.survey().workers))
    (seen,) = json.loads(stack.run("status", "--json").stdout)["models"][0]["workers"]
    assert (seen["failed_audits"], seen["engine"]) == (1, "padded, our linear layers, float32, cpu")
    assert f"on {worker.node}: 1. It has moved to a safer path" in stack.run("status").stdout

    (stack.folder / "bad-device").touch()
    client.embed("a b")
    assert worker.wait() == 1
    assert "no safe path is left" in worker.log
    assert "Traceback" not in worker.log
    (queue,) = stack.survey().queues.values()
    assert sum(lane.length for lane in queue.lanes) == 1  # back in line at once, with no death against it
