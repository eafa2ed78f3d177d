"""A chat that spells its tools in OpenAI's older way, as `functions`."""

import pytest

from tests.producers.gateway.test_batches import lines_of
from tests.producers.gateway.test_openai_fields import BOIL, CHAT, batch_of_one, chat_echo
from tests.producers.gateway.test_responses import said
from tests.support.cheap import script
from tests.support.gateway import error_of

CALLED = {"name": "boil", "arguments": '{"litres": 1}'}
ASKING = {
    "messages": said(script({"tool_calls": [[0, "a", *CALLED.values()], [1, "b", "boil", "{}"]]})),
    "functions": [BOIL["function"]],
}


def test_the_engine_gets_functions_and_their_calls_as_tools(gateway):
    turn = {"role": "assistant", "content": None, "function_call": CALLED}
    output = {"role": "function", "name": "boil", "content": "!echo"}
    older = {"functions": [BOIL["function"]], "function_call": BOIL["function"]}
    call = {"id": "call_1", "type": "function", "function": CALLED}
    assert chat_echo(gateway, messages=[*said("Tea?"), turn, output], **older) == {
        "messages": [
            *said("Tea?"),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            output | {"role": "tool", "tool_call_id": "call_1"},
        ],
        "tools": [BOIL],
        "tool_choice": BOIL,
        "parallel_tool_calls": False,
    }


def test_a_reply_has_one_function_call_whole_or_in_a_batch(gateway):
    (row,) = lines_of(gateway.openai, batch_of_one(gateway, ASKING).output_file_id)
    message = {"role": "assistant", "content": None, "refusal": None, "function_call": CALLED}
    for reply in (gateway.http.post(CHAT, json=ASKING).json(), row["response"]["body"]):
        (choice,) = reply["choices"]
        assert (choice["message"], choice["finish_reason"]) == (message, "function_call")


def test_a_stream_adds_up_to_one_function_call(gateway):
    with gateway.openai.chat.completions.stream(model="writer", **ASKING) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.function_call.to_dict(), choice.finish_reason) == (CALLED, "function_call")


@pytest.mark.parametrize("fields", [{"tools": [BOIL]}, {"functions": "boil"}], ids=str)
def test_functions_that_cannot_stand_for_the_tools_are_refused(gateway, fields):
    assert error_of(gateway.http.post(CHAT, json=ASKING | fields), 400)["param"] == "functions"
