"""A worker's settings. Each is a flag of `busload worker`, and a BUSLOAD_* variable."""

from busload.settings.model import ModelSettings, check_name, either_flag, read_prompts
from busload.settings.worker import DEFAULT_GRACE_PERIOD, WorkerSettings, default_data_dir

__all__ = [
    "DEFAULT_GRACE_PERIOD",
    "ModelSettings",
    "WorkerSettings",
    "check_name",
    "default_data_dir",
    "either_flag",
    "read_prompts",
]
