"""A faulty backend for the encoders. `python -m tests.support.faulty_encoder ARGUMENTS` is `busload` on it.

There, the file "bad-kernel" in CHEAP_FOLDER breaks its attention, and "bad-device" breaks every path.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import torch

from busload.workers.engines.encoder import rungs
from busload.workers.engines.ops.reference import TorchOps
from tests.support.faulty import audit_every_batch, break_every_model


def break_attention(patch, is_wrong):
    """Give each token its neighbour's output, whenever `is_wrong` holds for the lengths in the batch."""

    class FaultyOps(TorchOps):
        has_faster_linear = True  # as on the CPU, whose rungs it stands in for

        def attention(self, spec):
            right = super().attention(spec)

            def attend(rows, plan):
                mixed = right.attend(rows, plan)
                return -mixed.roll(1, 0) if is_wrong([len(s.positions) for s in plan.segments]) else mixed

            return SimpleNamespace(store=right.store, attend=attend)

    patch(rungs, "open_ops", lambda device, *_, graphs: FaultyOps(device, torch.float32))


if __name__ == "__main__":
    from busload.cli import main

    folder = Path(os.environ["CHEAP_FOLDER"])
    break_attention(setattr, lambda lengths: (folder / "bad-kernel").exists())
    break_every_model((folder / "bad-device").exists)
    audit_every_batch(setattr)
    main()
