"""Engines that cost nothing, for testing the queue. `python -m tests.support.cheap` serves one.

An answer follows from its text alone (`vector_of`, `score_of`, `answer_of`), and a word is a token. A text
that starts with "!" misbehaves:

    !raise, !nan, !die, !hang    the model raises, gives NaN, kills its process, or never returns
    !gate NAME                   the call waits for `Stack.open_gate(NAME)`; a generation, after three tokens
    !sleep SECONDS               the call takes that long
    !flaky N                     the first N calls that hold this text raise TransientError
    !oom N                       a call with more than N items runs out of memory
    !prepare-gate NAME           tokenising waits for `Stack.open_gate(NAME)`
    !exit-while-preparing        ends the thread that tokenises
    !script JSON                 a generation takes these steps: each its text, or fields of a `Delta` (with
                                 `tool_calls` as lists of arguments), or {"gate": NAME}, or {"error": TEXT}.
                                 In a text, "{random}" differs each time
    !break, !crash               the engine finds that it is broken; a generator's step raises
    !echo                        a chat's answer is its body, in JSON

A source may end in a query, as in "cheap?bytes=100&load=0.2":

    bytes=N, load=SECONDS        its size, and how long it takes to load
    holds=N                      its size once loaded, if that is another
    gate=NAME, fail=NAME         until `Stack.open_gate(NAME)`, its load waits, or fails
    oom=NAME                     until then, its load runs out of memory
    die=1                        its load kills the process
    device=1, fingerprint=TEXT   it takes turns on the device; its version
    salt=TEXT                    it embeds or generates as if this came before each text

Variables: CHEAP_RECORD (log each call for `Stack.calls`, and leave the file "closed"), CHEAP_CALL_MS (the
cost of a call or step), CHEAP_DIMENSIONS (8), CHEAP_FINGERPRINT, CHEAP_HARMLESS (survive !die),
CHEAP_TOKENIZER (publish `word_tokenizer`).
"""

import json
import math
import os
import signal
import sys
import time
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qsl

import numpy as np

from busload.errors import InvalidRequest, ItemError, TransientError
from busload.kinds.classify import Label
from busload.kinds.generate import ToolCallDelta
from busload.wire.tokenizers import TokenizerSpec
from busload.workers.engines.failures import EngineBroken
from busload.workers.engines.protocol import BatchOutput, Delta, EngineInfo, Item, Step

MAX_TOKENS = 512
FOLDER = Path(os.environ.get("CHEAP_FOLDER", "."))
CALL_SECONDS = float(os.environ.get("CHEAP_CALL_MS", "0")) / 1000
RECORD = "CHEAP_RECORD" in os.environ
DIMENSIONS = int(os.environ.get("CHEAP_DIMENSIONS", "8"))


def vector_of(text, dimensions=8):
    return np.arange(dimensions, dtype=np.float32) + np.float32(zlib.crc32(text.encode()) % 2**23)


def score_of(query, document):
    return float(len(set(query.split()) & set(document.split())))


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


def answer_of(prompt, tokens):
    return "".join(_word(prompt, position) for position in range(tokens))


def _word(prompt, position):
    return f" w{position}-{zlib.crc32(prompt.encode()) % 1000}"


def word_tokenizer():
    """Packed. What lies between spaces is one token, "[CLS]" opens a text, and there is one named prompt."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    rust = Tokenizer(models.WordLevel({"[CLS]": 0, "[UNK]": 1, "bus": 2}, "[UNK]"))
    rust.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    rust.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 0)])
    return TokenizerSpec(definition=rust.to_str(), prompts={"query": "search for: "}).pack()


def read_calls(folder, file="calls.jsonl"):
    path = folder / file
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _begin_call(texts):
    if RECORD:
        with (FOLDER / "calls.jsonl").open("a") as calls:
            calls.write(json.dumps(texts) + "\n")
    if CALL_SECONDS:
        time.sleep(CALL_SECONDS)


def _gate_is_shut(text):
    return text.startswith("!gate ") and not (FOLDER / f"gate-{text.split()[1]}").exists()


def _info(options, size, **facts):
    fingerprint = os.environ.get("CHEAP_FINGERPRINT", "cheap-1")
    size, tokens = options.max_batch_size or size, options.max_batch_tokens or 2**20
    tokenizer = word_tokenizer() if "CHEAP_TOKENIZER" in os.environ else None
    return EngineInfo(fingerprint, size, tokens, "cheap", max_tokens=MAX_TOKENS, tokenizer=tokenizer, **facts)


def _item(text, payload, truncate=True):
    tokens = text.count(" ") + 1
    if text == "!exit-while-preparing":
        raise SystemExit
    while text.startswith("!prepare-gate ") and _gate_is_shut(text.replace("prepare-", "", 1)):
        time.sleep(0.01)
    if not text:
        return ItemError("the text is empty", code="empty_input")
    if tokens > MAX_TOKENS and not truncate:
        return ItemError(f"the text has {tokens} tokens; the limit is {MAX_TOKENS}", code="input_too_long")
    return Item((text, payload), min(tokens, MAX_TOKENS), tokens > MAX_TOKENS, identity=(text, payload))


class CheapEmbedder:
    salt = ""

    def __init__(self, options):
        self.info = _info(options, 64, dimensions=DIMENSIONS)
        self._tries = Counter()

    def prepare(self, body):
        if (body.dimensions or 0) > DIMENSIONS:
            raise InvalidRequest(f"the model has {DIMENSIONS} dimensions", param="dimensions")
        return [_item(text, body.dimensions or DIMENSIONS, body.truncate) for text in body.input]

    def run(self, items):
        texts = [item.payload[0] for item in items]
        _begin_call(texts)
        for text in texts:
            if text[0] == "!":
                self._misbehave(text, len(texts))
        return BatchOutput([self._value(*item.payload) for item in items])

    def close(self):
        if RECORD:
            (FOLDER / "closed").touch()

    def _value(self, text, dimensions):
        vector = vector_of(self.salt + text, dimensions)
        return vector * np.nan if text.startswith("!nan") else vector

    def _misbehave(self, text, batch_size):
        order, _, rest = text.partition(" ")
        amount = rest.partition(" ")[0]
        self._tries[text] += 1
        if order == "!raise":
            raise ValueError(f"cannot take {text}")
        if order == "!break":
            raise EngineBroken("no safe path is left")
        if order == "!die" and "CHEAP_HARMLESS" not in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        if order == "!flaky" and self._tries[text] <= int(amount):
            raise TransientError("try again")
        if order == "!oom" and batch_size > int(amount):
            raise MemoryError
        if order == "!sleep":
            time.sleep(float(amount))
        while order == "!hang" or _gate_is_shut(text):
            time.sleep(0.01)


class CheapReranker(CheapEmbedder):
    def __init__(self, options):
        super().__init__(options)
        self.info = _info(options, 64)

    def prepare(self, body):
        return [_item(document, (body.query, body.activation), body.truncate) for document in body.documents]

    def _value(self, document, wanted):
        query, activation = wanted
        score = float("nan") if document.startswith("!nan") else score_of(query, document)
        return sigmoid(score) if activation == "sigmoid" else score


class CheapClassifier(CheapReranker):
    """Its labels are an item's words, and a word scores its length."""

    def prepare(self, body):
        return [_item(" ".join(texts), None, body.truncate) for texts in body.input]

    def _value(self, text, _):
        return [Label(word, float("nan" if word == "!nan" else len(word))) for word in text.split()]


class CheapGenerator:
    """A step adds a word to each answer, up to `max_tokens` (8). A chat's prompt is its last message."""

    salt = ""

    def __init__(self, options):
        # An adapter's fingerprint is its path, and it answers as if its name came before the prompt.
        self.info = _info(options, 16, adapters=options.adapters)
        self._answers = {}

    def prepare(self, body):
        prompts = body.prompt or [body.messages[-1].content]
        return [_item(prompt, body, truncate=False) for prompt in prompts for _ in range(body.n)]

    def add(self, sequence, item, rank, progress):
        self._answers[sequence] = [rank, item, len(progress.token_ids)]

    def abort(self, sequence):
        self._answers.pop(sequence, None)

    def waiting(self, rank):
        return sum(
            self._answers[sequence][0] == rank for sequence in self._line()[self.info.max_batch_size :]
        )

    def step(self):
        running = self._line()[: self.info.max_batch_size]
        _begin_call([self._answers[sequence][1].payload[0] for sequence in running])
        deltas = [delta for sequence in running if (delta := self._advance(sequence))]
        if not deltas:
            time.sleep(0.01)
        return Step(deltas, running, len(running), drafted=2 * len(deltas), accepted=len(deltas))

    def kv_usage(self):
        return len(self._answers) / 1000

    def close(self):
        self._answers.clear()

    def _line(self):
        return sorted(self._answers, key=lambda n: (self._answers[n][0], self._answers[n][1].virtual_time))

    def _advance(self, sequence):
        _, item, position = answer = self._answers[sequence]
        prompt, body = item.payload
        if prompt.startswith(("!script ", "!echo")):
            return self._follow_script(sequence, prompt, body)
        if prompt == "!crash":
            raise ValueError(prompt)
        while prompt == "!hang":
            time.sleep(1)
        if position >= 3 and _gate_is_shut(prompt):
            return None
        answer[2] += 1
        delta = Delta(sequence, word := _word(self.salt + item.adapter + prompt, position), [position])
        if body.logprobs is not None:
            rivals = [{"token": f"rival{n}", "logprob": -1.0 - n} for n in range(body.logprobs)]
            delta.logprobs = [{"token": word, "logprob": -0.5, "top_logprobs": rivals}]
        if position >= 3 and prompt.startswith("!raise"):
            delta = Delta(sequence, error=ItemError("the model raised"))
        elif answer[2] >= (body.max_tokens or 8):
            delta.finish_reason = "length" if body.max_tokens else "stop"
            delta.prompt_tokens, delta.completion_tokens = item.tokens, answer[2]
        if delta.error or delta.finish_reason:
            del self._answers[sequence]
        return delta

    def _follow_script(self, sequence, prompt, body):
        _, item, position = answer = self._answers[sequence]
        is_echo = prompt.startswith("!echo")
        steps = [body.model_dump_json(exclude_defaults=True)] if is_echo else json.loads(prompt[8:])
        steps = [{"text": step} if isinstance(step, str) else step for step in steps]
        step = steps[position]
        if _gate_is_shut(f"!gate {step['gate']}" if "gate" in step else ""):
            return None
        answer[2] += 1
        text = step.get("text", "").replace("{random}", os.urandom(8).hex())
        delta = Delta(sequence, text, [position], reasoning=step.get("reasoning", ""))
        delta.tool_calls = [ToolCallDelta(*call) for call in step.get("tool_calls", ())]
        delta.prompt_tokens, delta.completion_tokens = item.tokens, answer[2]
        if "error" in step:
            delta = Delta(sequence, error=ItemError(step["error"]))
        elif answer[2] == len(steps):
            delta.finish_reason = "tool_calls" if any("tool_calls" in step for step in steps) else "stop"
        elif answer[2] == body.max_tokens:
            delta.finish_reason = "length"
        if delta.error or delta.finish_reason:
            del self._answers[sequence]
        return delta


def script(*steps):
    return f"!script {json.dumps(steps)}"


ENGINES = {
    "embed": CheapEmbedder,
    "rerank": CheapReranker,
    "classify": CheapClassifier,
    "generate": CheapGenerator,
}


def find_loader(model):
    from busload.workers.runtime.lifecycle import engine_loader

    if model.kind.name == "task":
        return engine_loader.find_loader(model)
    traits = dict(parse_qsl(model.source.partition("?")[2]))
    size = int(traits.get("bytes", 0))

    def load(options):
        _note_load("load", model.source)
        time.sleep(float(traits.get("load", 0)))
        while _gate_is_shut(f"!gate {traits['gate']}" if "gate" in traits else ""):
            time.sleep(0.01)
        if "fail" in traits and not (FOLDER / f"gate-{traits['fail']}").exists():
            raise ValueError("these weights are damaged")
        if "oom" in traits and not (FOLDER / f"gate-{traits['oom']}").exists():
            raise MemoryError
        if "die" in traits:
            os.kill(os.getpid(), signal.SIGKILL)
        engine = ENGINES[model.kind.name](options)
        fingerprint = traits.get("fingerprint", engine.info.fingerprint)
        engine.info = replace(
            engine.info, memory_bytes=int(traits.get("holds", size)), fingerprint=fingerprint
        )
        engine.salt = traits.get("salt", "")
        close = engine.close
        engine.close = lambda: (close(), _note_load("close", model.source))
        return engine

    budget = (lambda _: 2**40) if "device" in traits else None
    return engine_loader.EngineLoader(model.names[0], load, weigh=lambda _: size, budget=budget)


def _note_load(what, source):
    if RECORD:
        with (FOLDER / "loads.jsonl").open("a") as loads:
            loads.write(json.dumps([what, source]) + "\n")


if __name__ == "__main__":
    from busload.settings import WorkerSettings
    from busload.workers.worker import serve

    sys.exit(serve(WorkerSettings.read(), find_loader))
