"""A page marks each generated part as `<!--generated:NAME-->`, the text, and `<!--end-->`."""

import re
from pathlib import Path

from scripts.reference import commands, errors, limits, metrics, routes

PAGES = sorted((Path(__file__).parents[2] / "docs/reference").glob("*.md"))

_PART = re.compile(r"(<!--generated:([\w-]+)-->\n).*?(?=<!--end-->)", re.DOTALL)
_WRITERS = {
    "commands": commands.commands,
    "exceptions": errors.exceptions,
    "limits": limits.limits,
    "gateway-metrics": metrics.of_gateway,
    "worker-metrics": metrics.of_worker,
    "routes": routes.routes,
}


def regenerated(page: Path) -> str:
    return _PART.sub(lambda part: f"{part[1]}\n{_WRITERS[part[2]]()}\n\n", page.read_text(encoding="utf-8"))
