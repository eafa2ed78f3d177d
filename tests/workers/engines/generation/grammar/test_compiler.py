"""Compiling grammars beside other requests, and for each kind of tokenizer."""

import threading
import weakref
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from busload.errors import InvalidRequest
from busload.kinds.generate import GenerateBody
from busload.kinds.generate.grammars import literal
from busload.store.claims import Claim
from busload.workers.engines.generation.grammar import compiler
from busload.workers.runtime.claim_policy import ClaimPolicy, Order
from busload.workers.runtime.preparer import Preparer
from busload.workers.runtime.request import Request
from tests.support.generation import END, GROUPED, Driver, save_tiny_model

CHAT = [{"role": "user", "content": "no"}]


@pytest.fixture
def slow(monkeypatch):
    """A grammar with the word "slow" in it compiles only once the event is set."""
    state = SimpleNamespace(event=threading.Event(), compiled=[])
    compiled = compiler._compiled

    def held(vocabulary, lark, *others):
        state.compiled.append(lark)
        if "slow" in lark:
            state.event.wait()
        return compiled(vocabulary, lark, *others)

    monkeypatch.setattr(compiler, "_compiled", held)
    yield state
    state.event.set()


class Lane:
    """A worker's preparer, on a driver's engine. Each request's id is its pattern."""

    def __init__(self, driver):
        self._woken = threading.Semaphore(0)
        self._engine = driver.engine
        self.preparer = Preparer(self._prepare, None, None, self._woken.release)

    def add(self, *patterns):
        for each in patterns:
            self.preparer.add(Request(Claim(each, 0, 0, 0, 0, b"{}", items=8), None))

    def collect(self, count):
        ready = self.preparer.collect()
        while len(ready) < count:
            assert self.preparer.has_small or self._woken.acquire(timeout=60)
            ready += self.preparer.collect()
        return ready

    def _prepare(self, request, fetched):
        body = GenerateBody(prompt=["Z"], n=8, structured_outputs={"regex": request.id})
        request.items = self._engine.prepare(body)


def test_a_grammar_is_compiled_once_and_holds_up_only_its_own_requests(paged, slow):
    lane = Lane(paged)
    lane.add("slow", "slow", "quick")
    assert [request.id for request in lane.collect(1)] == ["quick"]
    assert lane.preparer.room([16] * 4) == [16] * 4
    slow.event.set()
    lane.add("quick")
    assert [request.error for request in lane.collect(3)] == [None] * 3
    assert len(slow.compiled) == 2


def test_a_tenant_whose_slow_grammars_fill_a_lane_is_passed_over_for_others(paged, slow):
    lane = Lane(paged)
    lane.add(*["slower"] * 64)
    while lane.preparer.has_small:
        assert lane.preparer.collect() == []
    policy = ClaimPolicy(16, lane.preparer.tenants)
    policy.noticed("other", 0, busy=False)
    order = policy.wanted(lane.preparer.room([16, 0, 0, 0]), open_lanes=4, now=0)
    assert order == Order([8, 0, 0, 0], passing={0: {"default"}})


def test_a_grammar_that_the_model_cannot_begin_fails_its_request_without_being_quoted(paged):
    lane = Lane(paged)
    lane.add("secret~", "~secret")  # this model's "~" is an end token
    for request in lane.collect(2):
        assert (type(request.error), request.error.param) == (InvalidRequest, "structured_outputs")
        assert request.error.message == compiler.CANNOT_FOLLOW


def test_choices_are_refused_if_the_model_cannot_spell_one_of_them(paged):
    with pytest.raises(InvalidRequest, match="vocabulary lacks"):
        paged.prepare(prompt="Z", structured_outputs={"choice": ["fine", "a~b"]})


def with_tokenizer(folder, backend):
    model = save_tiny_model(folder, "llama", **GROUPED | {"vocab_size": END + 8})
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template="{{ messages[0].content }}"
    ).save_pretrained(model)
    return Driver(model)


def test_a_sentencepiece_answer_is_exactly_its_text_whether_or_not_decoding_drops_a_space(tmp_path):
    """The tokenizer is shaped like Llama 2's, normalises, and has one token more than the model."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", "▁", "n", "o", "no", "▁no", "é", "!", "?"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("n", "o"), ("▁", "no")], byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), *spaces])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    driver = with_tokenizer(tmp_path, backend)
    spaced = {"logit_bias": {vocabulary["▁no"]: 100}, "max_tokens": 30}
    for text in ["no", " no", "  no", "{名", "no e\u0301 </s>?"]:
        exactly = [{"choice": [text]}, {"grammar": f"start: {literal(text)}"}]
        for source in [{"messages": CHAT}, {"prompt": "no"}, {"prompt": "名名"}, {"prompt": "</s>"}]:
            streams = [driver.answer(**source, structured_outputs=each, **spaced) for each in exactly]
            assert [(each.text, each.last.finish_reason) for each in streams] == [(text, "stop")] * 2
    usual = driver.answer(messages=CHAT, structured_outputs={"regex": "no|on"}, **spaced)
    assert usual.tokens == [vocabulary["▁no"]]
    fragments = {"logit_bias": {vocabulary[piece]: 100 for piece in "▁n"} | {ord("n"): 100}}
    label = driver.answer(prompt="no", structured_outputs={"choice": ["no", "no!"]}, **fragments)
    assert label.tokens[0] == vocabulary["no"]


def test_a_model_with_another_kind_of_tokenizer_refuses_constraints_and_still_answers(tmp_path):
    backend = Tokenizer(models.WordPiece({letter: at for at, letter in enumerate("?abc")}, unk_token="?"))
    backend.decoder = decoders.WordPiece()
    driver = with_tokenizer(tmp_path, backend)
    with pytest.raises(InvalidRequest, match="tokenizer cannot be held to a constraint"):
        driver.prepare(prompt="a", response_format={"type": "json_object"})
    assert driver.answer("a").last.finish_reason


@pytest.mark.slow
def test_t5_gives_labels_with_their_usual_tokens_and_refuses_what_it_cannot_spell():
    driver = Driver("google/flan-t5-small")
    question = "Is this review positive or negative? I hated it."
    label = driver.answer(question, structured_outputs={"choice": ["positive", "negative"]})
    assert (label.text, len(label.tokens)) == ("negative", 1)
    pattern = {"regex": "It is (positive|negative), I think"}
    assert driver.answer(question, structured_outputs=pattern).text == "It is negative, I think"
    with pytest.raises(InvalidRequest, match="vocabulary lacks"):
        driver.prepare(prompt=question, response_format={"type": "json_object"})


def test_a_closed_model_lets_go_of_its_vocabulary(llama):
    driver = Driver(llama)
    driver.answer("Z", structured_outputs={"regex": "[a-z]{3}"})
    (speller,) = [weakref.ref(each.vocabulary.spell.__self__) for each in driver.engine._compilers.values()]
    driver.engine.close()
    assert speller() is None
