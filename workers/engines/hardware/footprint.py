"""How much memory there is for models, and how much one will take, before any is loaded.

torch is imported late, since a worker with only tasks or remote engines does without it.
"""

import logging
import threading

from busload.workers.engines.protocol import EngineOptions

log = logging.getLogger(__name__)

# The rest is for each model call's own memory, and on a CPU for tokenizers and a load's second copy.
_BUDGET_SHARES = {"cpu": 0.8, "cuda": 0.95}

_importing = threading.Lock()  # a thread that imports torch beside another may get half of it


def device_budget(options: EngineOptions) -> int:
    """What models may hold on the device that this process uses. Ask before the first load."""
    with _importing:
        from busload.workers.engines.hardware import devices
    device = devices.pick_device(options.device, options.dtype)
    if device.type == "cuda":
        share = devices.gpu_share(device, options.device, options.memory_shared_by)
        free = min(share, devices.free_beside_neighbours(device, options.gpu_headroom_bytes))
    else:
        free = devices.free_memory(device) // options.memory_shared_by
    return int(free * _BUDGET_SHARES[device.type])


def weights_bytes(options: EngineOptions) -> int:
    """An estimate with the adapters, for which it downloads the weights. It is 0 if that fails."""
    try:
        with _importing:
            from busload.workers.engines.hardware import devices, weight_files
        device = devices.pick_device(options.device, options.dtype)
        width = 1 if options.dtype == "int8" else devices.pick_dtype(options.dtype, device).itemsize
        return weight_files.loaded_bytes(options, width, on_cpu=device.type == "cpu")
    except Exception as error:  # the load will say what is wrong
        log.debug("cannot tell the size of %s: %s", options.model, error)
        return 0
