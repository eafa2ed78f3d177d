"""What `busload doctor` prints."""

from busload.cli.views.tables import print_table
from busload.workers.tuning.doctor import Diagnosis, ModelReport
from busload.workers.tuning.machine import Machine


def print_diagnosis(diagnosis: Diagnosis) -> None:
    _print_machine(diagnosis.machine)
    if diagnosis.model and diagnosis.model.paths:
        _print_paths(diagnosis.model)
    if diagnosis.redis:
        print()
        print_table(("REDIS", "OUTCOME", ""), [(c.name, c.outcome, c.detail) for c in diagnosis.redis])
    print(f"\nVerdict: {diagnosis.verdict}")
    for problem in diagnosis.problems:
        print(f"- {problem}")


def _print_machine(machine: Machine) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    rows = [("versions", versions), ("driver", machine.driver), ("CUDA", machine.cuda)]
    rows += [*(("device", device) for device in machine.devices), ("CPU kernels", machine.kernels)]
    print_table(("system", machine.system), rows)


def _print_paths(model: ModelReport) -> None:
    print()
    rows = [
        (
            path.name,
            path.outcome,
            None if path.distance is None else f"{path.distance:.4%}",
            None if path.per_second is None else f"{path.per_second:,.1f}",
            path.reason or "",
        )
        for path in model.paths
    ]
    print_table(("PATH", "OUTCOME", "OFF BY", f"{model.unit.upper()}/S", ""), rows)
    if model.engine:
        print(f"\nA worker would run {model.name} as: {model.engine}")
