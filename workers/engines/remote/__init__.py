"""Engines that hand the work to an OpenAI-compatible server. They need no torch."""

from busload.workers.engines.remote.embed import load as load_embed
from busload.workers.engines.remote.generate import load as load_generate

__all__ = ["load_embed", "load_generate"]
