"""A request's `reasoning_effort`, in the words of one model's template."""

from typing import get_args

from busload.errors import InvalidRequest
from busload.kinds.generate.body import ReasoningEffort
from busload.wire.results import Json
from busload.workers.engines.generation.chat.learning import ANSWER, QUESTION
from busload.workers.engines.generation.chat.syntax import Thinking
from busload.workers.engines.generation.chat.template import ChatTemplate

_EFFORTS = get_args(ReasoningEffort)  # from none up
# Each family has its own name for the switch, and ignores the others.
_ON = {"enable_thinking": True, "thinking": True}
_OFF = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}


class Efforts:
    def __init__(self, template: ChatTemplate, thinking: Thinking | None) -> None:
        self._template = template
        self._thinking = thinking
        self._variables = {effort: self._nearest(effort) for effort in _EFFORTS}
        self._answer_prefix = self._learn_answer_prefix()

    def variables(self, effort: str | None) -> Json:
        return self._variables[effort] if effort else {}

    def skip_thinking(self, prompt: str) -> str:
        """What takes a prompt to where the answer begins, if the model would otherwise think first."""
        if thinking := self._thinking:
            if prompt.rstrip().endswith(thinking.opening.rstrip()):
                return thinking.closing + thinking.gap
            if prompt.rstrip().endswith(thinking.closing):
                return ""
        return self._answer_prefix

    def _nearest(self, effort: str) -> Json:
        """Many templates know only some of the efforts, and raise on the rest."""
        switch, known = (_OFF, _EFFORTS) if effort == "none" else (_ON, _EFFORTS[1:])
        by_distance = sorted(known, key=lambda each: abs(_EFFORTS.index(each) - _EFFORTS.index(effort)))
        choices = (switch | {"reasoning_effort": each} for each in by_distance)
        return next(filter(self._prompt, choices), switch)

    def _learn_answer_prefix(self) -> str:
        """What the template writes before an answer that has no thought, or else an empty thought."""
        off = self._variables["none"]
        prompt = self._prompt(off)
        chat = self._template.transcript([QUESTION, ANSWER], (), off)
        before, found, _ = chat.partition(ANSWER["content"])
        opens_turn = prompt not in ("", self._template.transcript([QUESTION], (), off))
        if opens_turn and found and before.startswith(prompt) and before.removeprefix(prompt).strip():
            return before.removeprefix(prompt)
        has_switch = prompt != self._prompt(self._variables["minimal"])
        if self._thinking and not has_switch:
            return self._thinking.opening + self._thinking.closing + self._thinking.gap
        return ""

    def _prompt(self, variables: Json) -> str:
        try:
            return self._template.render([QUESTION], (), variables)
        except InvalidRequest:
            return ""
