"""What a reply may be, and how it is read. The model is scripted, and the grammar is real."""

import json

import jsonschema
import pytest

from busload.workers.engines.protocol import Delta
from tests.support.chats import CLOCK, QUESTION, WEATHER, Forbidden, Said, tool

TOOLS = [WEATHER, CLOCK]
CITY = 'Å "}{</tool_call>'
ARGUMENTS = json.dumps({"city": CITY, "days": 3}, ensure_ascii=False)
CALLS = [("weather", ARGUMENTS), ("clock", "{}")]
THOUGHT = "<think>\nHm, <b>.\n</think>\n\n"
QWENS = ["qwen", "qwen in plain text", "qwen with a parser"]
NUMBER = {"structured_outputs": {"json": {"type": "object", "properties": {"n": {"type": "integer"}}}}}


def qwen(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def generic(name, arguments):
    return qwen(name, arguments).replace("\n", "")


def xml(name, **arguments):
    tags = "".join(f"\n<parameter={key}>\n{value}\n</parameter>" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>{tags}\n</function>\n</tool_call>"


OSLO, TIME = qwen("weather", '{"city": "Oslo"}'), qwen("clock", "{}")
SCRIPTS = {
    **dict.fromkeys(QWENS, f"{THOUGHT}Wait <a>.\n{qwen(*CALLS[0])}\n{TIME}"),
    "xml": f"{THOUGHT}Wait <a>.\n\n{xml('weather', city=CITY, days=3)}\n{xml('clock')}",
    "xml with no parser": f"{THOUGHT}Wait <a>. {generic(*CALLS[0])}\n{generic(*CALLS[1])}",
    "quoted": f"<|aside>thought\nHm, <b>.<aside|>Wait <a>."
    f"<|call>weather{{city:<|q|>{CITY}<|q|>,days:3}}<call|>"
    "<|call>clock{}<call|>",
    "python": f"{THOUGHT}Wait <a>.<|calls|>[weather(city={json.dumps(CITY, ensure_ascii=False)}, days=3), "
    "clock()]<|done|>",
    "plain": f"Wait <a>.\n{generic(*CALLS[0])}\n{generic(*CALLS[1])}",
}


def tokens_of(model, family):
    """A marker inside the city's name is spelled out, since no string may hold a control token."""
    before, inside, after = SCRIPTS[family].partition("{</tool_call>")
    encode = model(family).tokenizer.encode
    return [*encode(before), *(token for letter in inside for token in encode(letter)), *encode(after)]


@pytest.mark.parametrize("family", SCRIPTS)
def test_a_thought_text_and_two_calls_come_apart_in_each_familys_syntax(model, family):
    said = model(family).says(tokens_of(model, family), tools=TOOLS)
    assert said.parts == ("" if family == "plain" else "Hm, <b>.", "Wait <a>.", CALLS, "tool_calls")
    first, second = (piece for piece in said.pieces if piece.id)
    assert (first.index, second.index) == (0, 1)
    assert first.id != second.id


def test_json_arguments_are_streamed_as_they_are_written(model):
    pieces = model("qwen").says(OSLO, tools=TOOLS).pieces
    assert [piece.name for piece in pieces] == ["weather", *[None] * (len(pieces) - 1)]
    assert [piece.arguments for piece in pieces if piece.arguments in "Oslo"][-4:] == list("Oslo")


@pytest.mark.parametrize("family", ["qwen", "xml"])
def test_another_worker_goes_on_from_any_delta_with_nothing_repeated_or_lost(model, family):
    script = tokens_of(model, family)
    whole = model(family).says(script, tools=TOOLS)
    for sent in range(1, len(whole.deltas), 1 if family == "qwen" else 9):
        before = Said(whole.deltas[:sent])
        resumed = model(family).says(script, after=before, tools=TOOLS)
        assert resumed.parts == whole.parts
        assert [piece.index for piece in resumed.pieces if piece.id] == [0, 1]


@pytest.mark.parametrize("family", ["qwen", "qwen with a parser"])
def test_a_free_reply_gives_its_thought_apart_from_any_delta_on(model, family):
    script = f"{THOUGHT}Hm, é."
    whole = model(family).says(script)
    for sent in range(len(whole.deltas)):
        resumed = model(family).says(script, after=Said(whole.deltas[:sent]))
        assert resumed.parts == ("Hm, <b>.", "Hm, é.", [], "stop")


def test_an_answer_that_the_first_release_began_keeps_its_thought_in_its_text(model):
    begun = Said([Delta(0, "<think>\nH", model("qwen").tokenizer.encode("<think>\nH"))])
    assert model("qwen").says(f"{THOUGHT}Yes", after=begun).parts == ("", f"{THOUGHT}Yes", [], "stop")


def test_a_call_that_is_cut_says_length_and_no_markup_becomes_text(model):
    for most in range(1, len(model("qwen").tokenizer.encode(OSLO))):
        _, text, calls, reason = model("qwen").says(OSLO, tools=TOOLS, max_tokens=most).parts
        assert (text, reason) == ("", "length")
        assert all('{"city": "Oslo"}'.startswith(arguments) for _, arguments in calls)
    cut = model("xml").says(xml("weather", city="Oslo"), tools=TOOLS, max_tokens=40)
    assert cut.parts == ("", "", [], "length")


def test_a_cut_where_a_thought_or_a_call_could_begin_leaves_no_markup_as_text(model):
    cut = model("qwen in plain text").says(OSLO, tools=TOOLS, max_tokens=1, **NUMBER)
    assert cut.parts == ("", "", [], "length")


NAMED = {"tool_choice": {"type": "function", "function": {"name": "clock"}}}


@pytest.mark.parametrize("family", QWENS[:2])
@pytest.mark.parametrize(
    ("body", "allowed", "forbidden"),
    [
        ({}, ["", "Hi <tool", f"Hi {OSLO}"], [qwen("snow", "{}"), qwen("weather", "{}"), f"{OSLO} Hi"]),
        ({}, [THOUGHT + TIME], [qwen("weather", '{"city": "O", "days": 8}'), "<tool_call>", "<think>Hm"]),
        ({"tool_choice": "required"}, [f"{OSLO}\n{TIME}", THOUGHT + TIME], ["", "Hi", f"{THOUGHT}Hi"]),
        (NAMED, [TIME], [OSLO, f"{TIME}\n{TIME}"]),
        ({"parallel_tool_calls": False}, [OSLO, "Hi"], [f"{OSLO}\n{TIME}"]),
        (NUMBER, ['{"n": 1}', OSLO, THOUGHT + OSLO], ["Hi", '{"n": "1"}', '{"n": 1}' + OSLO]),
    ],
    ids=["auto", "thinking", "required", "named", "one", "format"],
)
def test_the_grammar_allows_just_what_the_request_does(model, family, body, allowed, forbidden):
    for script in allowed:
        said = model(family).says(script, tools=TOOLS, **body)
        assert len(said.calls) == script.count("<tool_call>")
        assert said.text == script.removeprefix(THOUGHT).partition("<tool_call>")[0].strip()
        assert said.parts[-1] == ("tool_calls" if said.calls else "stop")
    for script in forbidden:
        with pytest.raises(Forbidden):
            model(family).says(script, tools=TOOLS, **body)


def test_a_marker_that_the_model_spells_out_begins_a_call_that_is_held_too(model):
    encode = model("qwen").tokenizer.encode
    spelled = [token for letter in "<tool_call>" for token in encode(letter)]
    said = model("qwen").says(spelled + encode(TIME.removeprefix("<tool_call>")), tools=TOOLS)
    assert said.parts == ("", "", [("clock", "{}")], "tool_calls")
    with pytest.raises(Forbidden):
        model("qwen").says(spelled + encode("oops"), tools=TOOLS)


@pytest.mark.parametrize(
    ("family", "script"), [("plain", generic("snow", "{}")), ("qwen in plain text", "<think>Hm")]
)
def test_a_loose_pattern_lets_no_text_pass_for_a_call_or_a_thought(model, family, script):
    body = {"tools": TOOLS, "structured_outputs": {"regex": ".*"}}
    for text in ("", "<t"):
        assert model(family).says(text, **body).parts == ("", text, [], "stop")
    with pytest.raises(Forbidden):
        model(family).says(script, **body)


def test_calls_with_no_marker_come_first_or_not_at_all(model):
    call = '{"name": "clock", "parameters": {}}'
    assert model("bare").says(call, tools=TOOLS).parts == ("", "", [("clock", "{}")], "tool_calls")
    for text in (f"Try {call}", f" {call}", '{"na'):
        assert model("bare").says(text, tools=TOOLS).parts == ("", text, [], "stop")
    # They could not be told from an answer in JSON, so the generic format takes over.
    assert model("bare").says(generic("clock", "{}"), tools=TOOLS, **NUMBER).calls == [("clock", "{}")]


@pytest.mark.parametrize("family", QWENS)
def test_a_constraint_starts_after_the_thought_however_that_begins(model, family):
    says, wanted = model(family).says, {"structured_outputs": {"regex": " ?(yes|no)"}}
    opened = {"chat_template_kwargs": {"opens": True}}
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert says(f"{THOUGHT} yes", **wanted).parts == ("Hm, <b>.", " yes", [], "stop")
    assert says("no", **wanted).parts == says("no", **wanted, **off).parts == ("", "no", [], "stop")
    assert says("yes\n</think>\n\nno", **wanted, **opened).parts == ("yes", "no", [], "stop")
    assert says("yes\n</think>\n\nno", **opened).parts == ("yes", "no", [], "stop")
    for script, body in [(f"{THOUGHT}maybe", {}), (f"{THOUGHT}no", off), ("no", opened)]:
        with pytest.raises(Forbidden):
            says(script, **wanted, **body)


def test_markers_inside_a_constrained_answer_are_its_text(model):
    text = json.dumps({"a": "<think></think><tool_call>"})
    said = model("qwen in plain text").says(text, tools=TOOLS, response_format={"type": "json_object"})
    assert said.parts == ("", text, [], "stop")


def test_a_continued_message_goes_on_in_its_thought_or_its_text(model):
    def continued(begun, script):
        messages = [*QUESTION, {"role": "assistant", "content": begun}]
        return model("qwen with a parser").says(script, messages=messages, continue_final_message=True).parts

    assert continued("<think>\nSo", "on.</think>\n\nYes") == ("on.", "Yes", [], "stop")
    assert continued("It is", " late") == ("", " late", [], "stop")


def test_a_stop_string_ends_the_text_but_neither_a_thought_nor_a_call(model):
    says = model("qwen").says
    assert says(f"{THOUGHT}Oh, no", stop=",").parts == ("Hm, <b>.", "Oh", [], "stop")
    assert says(f"Oh, no {TIME}", stop=",", tools=TOOLS).parts == ("", "Oh", [], "stop")
    assert says(f"O{OSLO}", stop=["Os"], tools=TOOLS).parts[1:] == (
        "O",
        [("weather", '{"city": "Oslo"}')],
        "tool_calls",
    )


def test_a_call_that_the_models_parser_cannot_read_is_text(model):
    _, text, calls, reason = model("qwen with a parser").says("Hi <tool_call>{oops</tool_call> there").parts
    assert (text, calls, reason) == ("Hi {oops there", [], "stop")
    script = "<|call>weather{city:<|q|>\x01<|q|>}<call|>"
    assert model("quoted").says(script, tools=TOOLS).parts == ("", script, [], "stop")
    assert model("quoted").says(script, tools=TOOLS, **NUMBER).parts == ("", script, [], "length")
    script = xml("f", rows='["</function></tool_call>"]')
    letters = [token for letter in script[:-12] for token in model("xml").tokenizer.encode(letter)]
    tokens = letters + model("xml").tokenizer.encode(script[-12:])
    assert model("xml").says(tokens, tools=[tool("f", rows={"type": "array"})]).parts == (
        "",
        script,
        [],
        "stop",
    )


def test_tagged_arguments_are_held_to_their_schema_and_keep_their_types(model):
    paint = tool(
        "paint",
        ["colour"],
        note={"anyOf": [{"type": "string"}, {"type": "null"}]},
        colour={"$ref": "#/$defs/Colour"},
        code={"type": "string"},
        at={"$ref": "#/$defs/Point"},
    )
    point = {"type": "array", "items": {"type": "number"}, "maxItems": 2}
    paint["function"]["parameters"]["$defs"] = {"Colour": {"enum": ["red", "blue"]}, "Point": point}
    said = model("xml").says(
        xml("paint", note="null", colour="red", code="007", at="[1.5, 2]"), tools=[paint]
    )
    assert json.loads(said.calls[0][1]) == {"note": None, "colour": "red", "code": "007", "at": [1.5, 2]}
    for arguments in (
        {},
        {"colour": "green"},
        {"colour": "red", "at": "[1, 2, 3]"},
        {"colour": "red", "x": 1},
    ):
        with pytest.raises(Forbidden):
            model("xml").says(xml("paint", **arguments), tools=[paint])


@pytest.mark.parametrize(
    "odd",
    [
        tool("a-b"),
        tool("f", x={"type": "string", "pattern": "^a$"}),
        tool("f", x={"type": ["string", "integer"]}),
    ],
)
def test_a_tool_that_tags_cannot_hold_is_offered_in_the_generic_format(model, odd):
    assert "You can call these tools" in model("xml").prompt_text(tools=[WEATHER, odd])
    assert "You can call these tools" not in model("xml").prompt_text(tools=[WEATHER])


@pytest.mark.parametrize("family", ["qwen", "xml", "quoted", "python", "plain"])
def test_a_random_models_calls_always_satisfy_their_schemas(model, family):
    tools = [
        tool(
            "dim", ["level"], fade={"type": "boolean"}, level={"type": "integer", "minimum": 3, "maximum": 40}
        ),
        tool(
            "dim_all",
            [],
            rooms={"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
            how={"enum": ["up", "upper"]},
        ),
    ]
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    how = {
        "temperature": 2,
        "seed": 1,
        "n": 8,
        "max_tokens": 1000,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    streams = model(family).add_all(
        messages=QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False, **how
    )
    model(family).finish()
    for stream in streams:
        reasoning, text, [(name, arguments)], reason = Said(stream.deltas).parts
        assert (reasoning, text, reason) == ("", "", "tool_calls")
        jsonschema.validate(json.loads(arguments), schemas[name])
