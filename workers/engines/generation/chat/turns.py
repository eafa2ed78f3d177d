"""Ways to arrange a chat's turns, for templates that refuse some, or leave them out in silence."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from busload.wire.results import Json

_MARK = re.compile(r"zq_(\d+)_")


def arrangements(turns: list[Json]) -> Iterator[list[Json]]:
    """The chat as it is, and then ever further from that. Each holds all that was said."""
    yield turns
    system = [turn for turn in turns if turn["role"] == "system"]
    one_system = joined(system) + [turn for turn in turns if turn["role"] != "system"]
    no_system = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]
    tried = [turns]
    for arranged in (one_system, _alternating(one_system), _alternating(no_system)):
        if arranged not in tried:
            tried.append(arranged)
            yield arranged


def joined(turns: Sequence[Json]) -> list[Json]:
    """One turn for each run of a speaker's. A tool's results stay apart, since each answers its own call."""
    together: list[Json] = []
    for role, run in itertools.groupby(turns, key=lambda turn: turn["role"]):
        same = list(run)
        together += same if role == "tool" else [_as_one(same)]
    return together


def shows_all(turns: Sequence[Json], render: Callable[[list[Json]], str]) -> bool:
    """Whether every text and call reaches the prompt. Each is marked, as a template may trim or quote it."""
    numbers = itertools.count()

    def marked(text: str) -> str:
        return f"{text}zq_{next(numbers)}_" if text.strip() else text

    def marked_turn(turn: Json) -> Json:
        calls = [
            call | {"function": call["function"] | {"name": marked(call["function"]["name"])}}
            for call in turn.get("tool_calls", ())
        ]
        return turn | {"content": marked(turn["content"])} | ({"tool_calls": calls} if calls else {})

    shown = set(_MARK.findall(render([marked_turn(turn) for turn in turns])))
    return shown.issuperset(map(str, range(next(numbers))))


def _alternating(turns: list[Json]) -> list[Json]:
    """The user speaks first, if only to say nothing."""
    turns = joined(turns)
    start = int(turns[0]["role"] == "system")
    if start == len(turns) or turns[start]["role"] != "user":
        turns.insert(start, {"role": "user", "content": ""})
    return turns


def _as_one(run: list[Json]) -> Json:
    turn = dict(run[0])
    for field in ("content", "reasoning_content"):
        if texts := [each[field] for each in run if each.get(field)]:
            turn[field] = "\n\n".join(texts)
    if calls := [call for each in run for call in each.get("tool_calls", ())]:
        turn["tool_calls"] = calls
    return turn
