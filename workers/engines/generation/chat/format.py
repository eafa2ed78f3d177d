"""A model's way to chat: its own where it has one, and the generic one for the rest."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import orjson

from busload.batching.text_stream import Detokenizer
from busload.errors import InvalidRequest
from busload.kinds.generate import ChatMessage, Function, GenerateBody
from busload.wire.results import Json
from busload.workers.engines.generation.chat import generic, learning
from busload.workers.engines.generation.chat.effort import Efforts
from busload.workers.engines.generation.chat.grammar import reply_grammar
from busload.workers.engines.generation.chat.reply import MarkedReply, ParsedReply, Reply
from busload.workers.engines.generation.chat.shape import Calling, ReplyShape
from busload.workers.engines.generation.chat.syntax import CallSyntax
from busload.workers.engines.generation.chat.tagged import CallParser
from busload.workers.engines.generation.chat.template import ChatTemplate
from busload.workers.engines.generation.chat.turns import arrangements, joined, shows_all

log = logging.getLogger(__name__)

_Conversation = tuple[CallSyntax, list[Json], list[Json]]  # the turns and tools as a template takes them


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    tokens: list[int]
    shape: ReplyShape
    grammar: str | None


class ChatFormat:
    """It learns what the model has as it is made, and is then safe to use on any thread."""

    def __init__(self, tokenizer: Any, config: Any, end_tokens: Collection[int]) -> None:
        self._template = template = ChatTemplate(tokenizer)
        self._tokenizer = tokenizer
        self.end_tokens = frozenset({*end_tokens, *learning.learn_end_of_turn(template, set(end_tokens))})
        syntax = learning.learn_calls(template, [tokenizer.decode([token]) for token in self.end_tokens])
        response_template = tokenizer.response_template
        if response_template is None and syntax and syntax.tags:
            response_template = _default_response_template(tokenizer, config)
        self._thinking = learning.learn_thinking(template, response_template, syntax)
        self._efforts = Efforts(template, self._thinking)
        self._parser = CallParser(tokenizer, response_template) if response_template else None
        if syntax and syntax.tags and not (self._parser and self._parser.reads(syntax)):
            syntax = None
        self._own_syntax = syntax
        self._skipped = self._skipped_tokens()

    @property
    def description(self) -> str:
        calls = "its own" if self._own_syntax else "the generic"
        return f"calls tools in {calls} format" + (", and may think first" if self._thinking else "")

    def prompt(self, body: GenerateBody, may_fit: Callable[[str], bool]) -> ChatPrompt | None:
        """None if `may_fit` refuses its text, which is asked before the costly steps."""
        if not self._template.source:
            raise InvalidRequest("this model has no chat template; send a prompt instead", param="messages")
        if not any(message.content or message.tool_calls for message in body.messages or ()):
            return ChatPrompt([], ReplyShape(), None)
        variables = self._efforts.variables(body.reasoning_effort) | body.chat_template_kwargs
        render = partial(self._template.render, continued=body.continue_final_message)
        enforced = body.as_enforced()  # for the grammar; the model is shown the caller's own schemas
        conversations = self._conversations(body, self._syntax_for(enforced))
        syntax, turns, tools = _first_lossless(conversations, partial(render, variables=variables))
        text = render(turns, tools, variables)
        if not may_fit(text):
            return None
        is_off = variables.get("enable_thinking") is False
        skips_thought = is_off and body.reasoning_effort == "none" and not body.continue_final_message
        lead = self._efforts.skip_thinking(text) if skips_thought else ""
        shape = self._shape(enforced, syntax, text + lead, is_off)
        escaped = self._escaped(turns, tools, variables)
        if escaped != (turns, tools, variables):
            text = render(*escaped)
        return ChatPrompt(self._template.encode(text + lead), shape, reply_grammar(shape, self._template))

    def reader(self, shape: ReplyShape, body: GenerateBody, prompt_tokens: Sequence[int]) -> Reply:
        """A reader for one reply to this prompt."""
        detokenizer = Detokenizer(self._decode)
        has_parser = self._tokenizer.response_template and self._tokenizer.is_fast
        if has_parser and shape.is_free and not body.continue_final_message:
            try:
                parser = self._tokenizer.get_response_parser(prefix=list(prompt_tokens), token_ids=True)
                return ParsedReply(detokenizer, body.stop, parser)
            except Exception as error:  # the response template is the model's own program
                log.debug("the response parser raised %s on a prompt", type(error).__name__)
        if shape.thinking is None and shape.calling is None:
            return Reply(detokenizer, body.stop)
        return MarkedReply(detokenizer, body.stop, shape, self._parser)

    def _syntax_for(self, body: GenerateBody) -> CallSyntax:
        own = self._own_syntax
        if own is None:
            return generic.SYNTAX
        functions = body.callable_functions
        # With no marker, a call and an answer in JSON could begin alike.
        if functions and body.constraint and not (own.marker or body.must_call):
            return generic.SYNTAX
        if own.tags and self._parser and not all(self._parser.can_follow(own, each) for each in functions):
            return generic.SYNTAX
        return own

    def _conversations(self, body: GenerateBody, syntax: CallSyntax) -> Iterator[_Conversation]:
        """The chat in each form that the template might take, the best first."""
        messages, functions = body.messages or [], body.callable_functions
        has_tools = functions or any(message.tool_calls or message.role == "tool" for message in messages)
        if not (has_tools and syntax is generic.SYNTAX):
            names = generic.called_names(messages)
            tools = [_tool(function) for function in functions]
            for turns in arrangements([_turn(message, names) for message in messages]):
                yield syntax, turns, tools
        if has_tools:
            for turns in arrangements(joined(generic.turns(messages, functions))):
                yield generic.SYNTAX, turns, []

    def _escaped(
        self, turns: list[Json], tools: list[Json], variables: Json
    ) -> tuple[list[Json], list[Json], Json]:
        escape = self._template.escaped
        # A template finds an earlier thought by its markers, and a continued turn may open one.
        markers = (self._thinking.opening, self._thinking.closing) if self._thinking else ()
        try:
            turns = [escape(turn, markers if turn["role"] == "assistant" else ()) for turn in turns]
            return turns, escape(tools), escape(variables)
        except RecursionError:
            raise InvalidRequest("this chat holds JSON that is nested too deeply", param="messages") from None

    def _shape(self, body: GenerateBody, syntax: CallSyntax, prompt: str, is_off: bool) -> ReplyShape:
        calling = None
        if functions := body.callable_functions:
            parallel = body.parallel_tool_calls and isinstance(body.tool_choice, str)
            calling = Calling(syntax, functions, body.must_call, parallel)
        shape = ReplyShape(constraint=body.constraint, calling=calling)
        if (thinking := self._thinking) is None:
            return shape
        if body.continue_final_message and body.messages:
            begun = body.messages[-1].content
            may_think = in_thought = begun.rfind(thinking.opening) > begun.rfind(thinking.closing)
        else:
            in_thought = prompt.rstrip().endswith(thinking.opening.rstrip())
            # Only a grammar can stop a model whose template ignores this.
            is_barred = is_off and not shape.is_free
            may_think = in_thought or not (is_barred or prompt.rstrip().endswith(thinking.closing))
        return replace(shape, thinking=thinking, in_thought=in_thought) if may_think else shape

    def _skipped_tokens(self) -> frozenset[int]:
        """The special tokens that are left out of a reply's text: all that its reader does not look for."""
        markup = repr((self._thinking, self._own_syntax, generic.SYNTAX))
        added = self._tokenizer.added_tokens_decoder.items()
        return frozenset(number for number, token in added if token.special and token.content not in markup)

    def _decode(self, tokens: list[int]) -> str:
        kept = [token for token in tokens if token not in self._skipped]
        return str(self._tokenizer.decode(kept, clean_up_tokenization_spaces=False))


def _first_lossless(conversations: Iterator[_Conversation], render: Callable[..., str]) -> _Conversation:
    """The first that the template takes, and leaves nothing out of."""
    refusal = None
    for syntax, turns, tools in conversations:
        try:
            if shows_all(turns, partial(render, tools=tools)):
                return syntax, turns, tools
        except InvalidRequest as error:
            refusal = refusal or error
    message = "the model's chat template would leave out some of these messages; send a prompt instead"
    raise refusal or InvalidRequest(message, param="messages")


def _turn(message: ChatMessage, names: dict[str | None, str]) -> Json:
    turn = message.model_dump(exclude_none=True)
    if message.role == "developer":
        turn["role"] = "system"
    if message.tool_call_id in names:
        turn["name"] = names[message.tool_call_id]
    for call in turn.get("tool_calls", ()):
        call["function"]["arguments"] = _object(call["function"]["arguments"])
    return turn


def _tool(function: Function) -> Json:
    """Templates expect every field to be there."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    fields = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": fields}


def _object(arguments: str) -> Json:
    """Templates take arguments as an object. Those of a call that was cut are none."""
    try:
        value = orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


def _default_response_template(tokenizer: Any, config: Any) -> Json | None:
    """transformers' server has one for some families whose tokenizers come without."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:
        return None
    # Later releases take a config, and earlier ones a model.
    return get_response_template(
        tokenizer, cast(Any, SimpleNamespace(model_type=config.model_type, config=config))
    )
