"""Reading a /metrics page."""

import httpx
from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, url, key=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.text = (
            httpx.get(f"{url}/metrics", headers=headers, timeout=60, trust_env=False).raise_for_status().text
        )
        families = text_string_to_metric_families(self.text)
        self._samples = [sample for family in families for sample in family.samples]

    def samples(self, name, **labels):
        """`name` is without its "busload_"."""
        return [
            s for s in self._samples if s.name == f"busload_{name}" and labels.items() <= s.labels.items()
        ]

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels, or None if there is none."""
        samples = self.samples(name, **labels)
        return sum(sample.value for sample in samples) if samples else None
