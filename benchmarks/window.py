"""The self-tuning window against the best fixed one, on the simulated clock of `benchmarks.simulation`."""

from benchmarks.figures import Row, Table, Target
from benchmarks.plan import Plan
from benchmarks.simulation import SCENARIOS


def run(plan: Plan) -> list[Table]:
    note = "The engines are formulas, so this compares policies, and is the same on every machine."
    table = Table(
        title="Peak rate within the p99 target", unit="requests/s", rows=[], notes=[note], chart="none"
    )
    shares = []
    for scenario in plan.size(SCENARIOS, SCENARIOS[:1]):
        fixed, limits = scenario.best_fixed()
        steered = scenario.highest_load(scenario.target_pace)
        shares.append(steered / fixed)
        rival = f"{shares[-1]:.0%} of the best fixed window ({limits.size} items, {limits.wait * 1000:g} ms)"
        table.rows.append(Row(side=str(scenario), samples=[scenario.engine.rate(steered)], note=rival))
    claim = "--target-p99-ms against the best fixed window, at worst"
    table.targets.append(Target(claim=claim, value=min(shares), bound=0.9, style="percent"))
    return [table]
