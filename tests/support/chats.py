"""Tiny models whose templates write thinking and calls in several families' ways, and scripted replies."""

from dataclasses import dataclass, field

import transformers

from busload.kinds.generate.answers import join_tool_calls
from busload.workers.engines.generation.answer import Answer, SampledToken
from busload.workers.engines.protocol import SavedProgress
from tests.support.generation import END, GROUPED, Driver, save_tiny_model

QUESTION = [{"role": "user", "content": "Hi"}]


def tool(name, required=None, **properties):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer", "maximum": 7})
CLOCK = {"type": "function", "function": {"name": "clock"}}


def _template(call, *, between="\n", around=("", ""), thought=("<think>\n", "\n</think>\n\n")):
    """A chat in turns, whose calls are each `call`. The variable `opens` makes it open the thought."""
    opening, closing = thought
    return (
        "{% if tools %}<|start|>tools{{ '\\n' }}{{ tools | tojson }}<|endoftext|>{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role + '\\n' }}"
        f"{{% if m.reasoning_content %}}{{{{ {opening!r} + m.reasoning_content + {closing!r} }}}}"
        "{% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{around[0]}{{% for c in m.tool_calls | map(attribute='function') %}}"
        f"{{{{ '' if loop.first else {between!r} }}}}{call}{{% endfor %}}{around[1]}{{% endif %}}"
        "<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}"
        f"{{% if enable_thinking is false %}}{{{{ {opening + closing!r} }}}}"
        f"{{% elif opens %}}{{{{ {opening!r} }}}}{{% endif %}}{{% endif %}}"
    )


def _each_argument(text, between=""):
    separator = f"{{{{ '' if loop.first else {between!r} }}}}"
    return f"{{% for k, v in c.arguments.items() %}}{separator}{text}{{% endfor %}}"


def _responses(calls, thought=("<think>", "</think>")):
    thinking = {"open": thought[0], "close": thought[1]}
    function = calls.pop("function", {"name": "{name}", "arguments": "{content}"})
    calls |= {"transform": {"type": "function", "function": function}}
    fields = {"reasoning_content": thinking, "tool_calls": calls, "content": {"close": "<|endoftext|>"}}
    return {"start_anchor": "<|start|>assistant\n", "fields": fields}


@dataclass(frozen=True)
class Family:
    template: str
    tokens: tuple[str, ...] = ()  # added, like Qwen's, so they are decoded
    special_tokens: tuple[str, ...] = ()
    response_template: dict | None = None


_QWEN = _template(
    '<tool_call>\n{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>'
)
_QWEN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_XML = _template(
    "<tool_call>\n<function={{ c.name }}>"
    + _each_argument("{{ '\\n' }}<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>")
    + "{{ '\\n' }}</function>\n</tool_call>"
)
FAMILIES = {
    "qwen": Family(_QWEN, _QWEN_TOKENS),
    "qwen in plain text": Family(_QWEN),
    "qwen with a parser": Family(
        _QWEN,
        special_tokens=_QWEN_TOKENS,
        response_template=_responses(
            {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "function": "{content}"}
        ),
    ),
    "bare": Family(
        _template('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}', between="")
    ),
    "xml": Family(
        _XML,
        _QWEN_TOKENS,
        response_template=_responses(
            {
                "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
                "close_pattern": r"</function>\s*</tool_call>",
                "repeats": True,
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
            }
        ),
    ),
    "xml with no parser": Family(_XML, _QWEN_TOKENS),
    "quoted": Family(
        _template(
            "<|call>{{ c.name + '{' }}"
            + _each_argument("{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}", ",")
            + "}<call|>",
            between="",
            thought=("<|aside>thought\n", "<aside|>"),
        ),
        special_tokens=("<|call>", "<call|>", "<|q|>", "<|aside>", "<aside|>"),
        response_template=_responses(
            {
                "open_pattern": r"<\|call>(?P<name>\w+)",
                "close": "<call|>",
                "repeats": True,
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["<|q|>", "<|q|>"]]},
            },
            thought=("<|aside>thought\n", "<aside|>"),
        ),
    ),
    "python": Family(
        _template(
            "{{ c.name }}(" + _each_argument("{{ k }}={{ v | tojson }}", ", ") + ")",
            between=", ",
            around=("<|calls|>[", "]<|done|>"),
        ),
        special_tokens=("<|calls|>", "<|done|>"),
        response_template=_responses(
            {
                "open": "<|calls|>",
                "close": "<|done|>",
                "content": "python-call-list",
                "transform_each": True,
                "function": {"name": "{name}", "arguments": "{arguments}"},
            }
        ),
    ),
    # It has no tools and no system turn, and its roles must alternate.
    "plain": Family(
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|start|>{{ m.role + '\\n' + m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
    ),
}


def save_chat_model(folder, family):
    """`family` is a `Family`, or its name."""
    family = FAMILIES[family] if isinstance(family, str) else family
    sizes = {**GROUPED, "vocab_size": END + 8, "max_position_embeddings": 4096, "num_hidden_layers": 1}
    save_tiny_model(folder, "qwen3", family.template, **sizes)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<|start|>", *family.special_tokens], special_tokens=True)
    tokenizer.add_tokens(list(family.tokens))
    tokenizer.response_template = family.response_template
    tokenizer.save_pretrained(folder)
    return str(folder)


class Forbidden(Exception):
    """The grammar does not allow the script. It holds the text that it did allow."""


@dataclass
class Said:
    """Deltas, joined."""

    deltas: list = field(default_factory=list)

    @property
    def progress(self):
        tokens = [token for delta in self.deltas for token in delta.token_ids]
        return SavedProgress(tokens, self.text, self.reasoning, join_tool_calls(self.pieces))

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def reasoning(self):
        return "".join(delta.reasoning for delta in self.deltas)

    @property
    def pieces(self):
        return [piece for delta in self.deltas for piece in delta.tool_calls]

    @property
    def calls(self):
        return [(call.name, call.arguments) for call in join_tool_calls(self.pieces)]

    @property
    def parts(self):
        return self.reasoning, self.text, self.calls, self.deltas[-1].finish_reason


class ChatModel(Driver):
    def __init__(self, folder, family):
        super().__init__(save_chat_model(folder, family))
        self.checkpoint = self.engine._checkpoint
        self.tokenizer = self.checkpoint.tokenizer

    def prompt(self, messages=QUESTION, **body):
        (item,) = self.prepare(**{"messages": messages, "max_tokens": 1000, **body})
        return item.payload

    def prompt_text(self, messages=QUESTION, **body):
        return self.tokenizer.decode(self.prompt(messages, **body).tokens)

    def says(self, script, *, after=None, **body):
        """The reply of a model that writes this text or these tokens, going on `after` an earlier worker."""
        tokens = [*(self.tokenizer.encode(script) if isinstance(script, str) else script), END]
        said = Said(list(after.deltas) if after else [])
        answer = Answer(0, self.prompt(**body), self.checkpoint, said.progress)
        while not answer.has_ended:
            at = len(answer.tokens)
            if answer.tokens != tokens[:at] or (answer.matcher and not _allows(answer.matcher, tokens[at])):
                raise Forbidden(self.tokenizer.decode(answer.tokens))
            said.deltas.append(answer.extend(SampledToken(tokens[at])))
        if not (said.deltas and said.deltas[-1].finish_reason):
            said.deltas.append(answer.report())
        if (
            answer.finish_reason != "length"
            and not answer.prompt.body.stop
            and answer.tokens not in (tokens, tokens[:-1])
        ):
            raise Forbidden(self.tokenizer.decode(answer.tokens))
        return said


def _allows(matcher, token):
    """A matcher that is not ready takes no token, so the same one is offered again."""
    masks = matcher.allowed_along(())
    return masks is None or masks[0][token // 8] >> token % 8 & 1
