"""What a request's `prompt_name` selects: a text to put first, and in some models other layers or limits."""

from collections.abc import Mapping
from typing import NamedTuple

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Router, Transformer

from busload.wire.tokenizers import find_prompt

# The tasks of `encode_query` and `encode_document`, by the names that those look for a prompt under.
_TASKS = {"query": "query", "document": "document", "passage": "document", "corpus": "document"}


class Prompt(NamedTuple):
    text: str = ""
    task: str | None = None  # sentence-transformers' own argument, if the model heeds it

    @property
    def arguments(self) -> dict[str, str]:
        """For `preprocess` and `forward`."""
        return {"task": self.task} if self.task else {}


NO_PROMPT = Prompt()


class Prompts:
    def __init__(self, model: BaseModel, given: Mapping[str, str]) -> None:
        tasks = tasks_of(model)
        texts = dict.fromkeys(tasks, "") | _saved(model.prompts) | dict(given)
        self.named = {
            name: Prompt(text, next((task for task in (name, _TASKS.get(name)) if task in tasks), None))
            for name, text in texts.items()
        }
        self.default = self.named.get(model.default_prompt_name or "", NO_PROMPT)._replace(task=None)
        self.all = list(dict.fromkeys([self.default, NO_PROMPT, *self.named.values()]))
        # What decides the answers, beyond the model's files as sentence-transformers' `encode` reads them.
        self.facts = {name: fact for name, fact in (("prompts", dict(given)), ("tasks", tasks)) if fact}

    def find(self, name: str | None) -> Prompt:
        if name is None:
            return self.default
        return find_prompt(self.named, name) if name else NO_PROMPT


def tasks_of(model: BaseModel) -> list[str]:
    """The tasks that the model treats in a way of their own."""
    if not isinstance(model, SentenceTransformer):
        return []
    parts = list(model.modules())
    routers = [part for part in parts if isinstance(part, Router)]
    tasks = {name for router in routers for name in router.sub_modules if name not in model.modalities}
    tasks |= {task for router in routers for task, _ in router.route_mappings if task}
    if any(isinstance(part, Transformer) and _heeds_task(part) for part in parts):
        tasks |= set(_TASKS.values())
    return sorted(task for task in tasks if all(_has_text_route(router, task) for router in routers))


def _heeds_task(module: Transformer) -> bool:
    in_template = "message" in module.modality_config and module._chat_template_declares_task()
    return bool(module.query_length or module.document_length or module.query_expansion or in_template)


def _has_text_route(router: Router, task: str) -> bool:
    try:
        route = router.sub_modules[str(router._resolve_route(task, "text"))]
    except ValueError:
        return False
    return "text" in getattr(next(route.children()), "modalities", ["text"])


def _saved(prompts: Mapping[str, str | None]) -> dict[str, str]:
    """sentence-transformers gives every model an empty `query` and `document`, and saves them with it.

    One of those is the author's word only beside the other: a model that prompts just its queries is common.
    """
    sides = {_TASKS.get(name) for name, text in prompts.items() if text} - {None}
    return {
        name: text or ""
        for name, text in prompts.items()
        if text or name not in _TASKS.values() or (sides and name not in sides)
    }
