"""Redis loses power, and with it a stream's last events, which a worker then generates again."""

import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

import busload
from tests.support.cheap import script
from tests.support.gateway import error_of, events, start_gateway
from tests.support.processes import Stack
from tests.support.waiting import wait_until


def prompt_with(second):
    return script("kept ", {"text": second, "gate": "second"}, {"text": " end", "gate": "last"})


SAMPLED, GREEDY = prompt_with("{random}"), prompt_with("the same")


class Reader:
    """Reads a stream on a thread, and keeps what it has had and how that ended."""

    def __init__(self, pool, stream, text_of):
        self.seen, self._text_of = [], text_of
        self.ending = pool.submit(self._read, stream)

    @property
    def texts(self):
        return [text for each in self.seen if (text := self._text_of(each))]

    def last_with_text(self):
        return [each for each in self.seen if self._text_of(each)][-1]

    def _read(self, stream):
        try:
            for each in stream():
                self.seen.append(each)
        except (busload.BusloadError, openai.APIError) as error:
            return error.code
        last = self.seen[-1]
        return last["data"]["error"]["code"] if isinstance(last, dict) else "complete"


def subscribe(gateway, after=None):
    headers = {"last-event-id": after} if after else {}
    with gateway.http.stream("GET", "/v1/requests/sampled/events", headers=headers) as reply:
        yield from events(reply) if reply.is_success else [{"data": {"error": error_of_stream(reply)}}]


def error_of_stream(reply):
    reply.read()
    return error_of(reply, 502)


def start_readers(pool, client, gateway):
    sampled, greedy = client.generate(SAMPLED, request_id="sampled"), client.generate(GREEDY)
    chat = {"model": "cheap", "messages": [{"role": "user", "content": SAMPLED}], "stream": True}
    responses = gateway.openai.responses

    def delta_of(event):
        return getattr(event, "delta", "")

    streams = {
        "python": (sampled.stream, lambda chunk: chunk.text),
        "greedy": (greedy.stream, lambda chunk: chunk.text),
        "events": (lambda: subscribe(gateway), lambda event: event["data"].get("text")),
        "chat": (
            lambda: gateway.openai.chat.completions.create(**chat),
            lambda c: c.choices[0].delta.content,
        ),
        "response": (lambda: responses.create(input=SAMPLED, stream=True), delta_of),
        "background": (lambda: responses.create(input=SAMPLED, stream=True, background=True), delta_of),
    }
    return {name: Reader(pool, *stream) for name, stream in streams.items()}


@pytest.fixture(scope="module", params=["the claim too", pytest.param("one event", marks=pytest.mark.slow)])
def loss(request, tmp_path_factory):
    """Readers of every sort have had two events of three when Redis goes back to an earlier moment."""
    folder = tmp_path_factory.mktemp("loss")
    with (
        ThreadPoolExecutor(8) as pool,
        Stack(folder, fsync="always") as stack,
        busload.Client(stack.url) as client,
    ):
        worker, gateway = stack.cheap("generate", lease=60), start_gateway(stack)

        def wait_for_texts(count):
            wait_until(lambda: all(len(reader.texts) == count for reader in readers.values()))

        worker.signal(signal.SIGSTOP)
        readers = start_readers(pool, client, gateway)
        wait_until(lambda: stack.redis.client.llen("busload.generate.cheap") == 5)
        if request.param == "one event":
            worker.signal(signal.SIGCONT)
            wait_for_texts(1)
        shutil.copytree(folder / "redis", folder / "on disk")
        worker.signal(signal.SIGCONT)
        stack.open_gate("second")
        wait_for_texts(2)

        stack.redis.kill()
        shutil.copytree(folder / "on disk", folder / "redis", dirs_exist_ok=True)
        stack.redis.start()
        stack.open_gate("last")
        endings = {name: reader.ending.result(60) for name, reader in readers.items()}
        answer = client.handle("sampled").result(60).text
        yield SimpleNamespace(client=client, gateway=gateway, readers=readers, endings=endings, answer=answer)


@pytest.mark.parametrize("name", ["python", "events", "chat", "response", "background"])
def test_a_reader_is_interrupted_rather_than_given_the_end_of_another_answer(loss, name):
    assert (loss.endings[name], len(loss.readers[name].texts)) == ("stream_interrupted", 2)


def test_a_reader_goes_on_if_the_same_events_are_generated_again(loss):
    assert (loss.endings["greedy"], loss.readers["greedy"].texts) == (
        "complete",
        ["kept ", "the same", " end"],
    )


def test_the_offset_of_a_lost_chunk_resumes_nothing(loss):
    offset = loss.readers["python"].seen[-1].offset
    with pytest.raises(busload.RequestFailed) as raised:
        next(loss.client.handle("sampled").stream(offset))
    assert raised.value.code == "stream_interrupted"


def test_the_id_of_a_lost_event_resumes_nothing(loss):
    (refusal,) = subscribe(loss.gateway, loss.readers["events"].last_with_text()["id"])
    assert refusal["data"]["error"]["code"] == "stream_interrupted"


def test_the_number_of_a_responses_lost_event_resumes_nothing(loss):
    reader = loss.readers["background"]
    after = reader.last_with_text().sequence_number
    with pytest.raises(openai.APIError) as raised:
        list(
            loss.gateway.openai.responses.retrieve(
                reader.seen[0].response.id, stream=True, starting_after=after
            )
        )
    assert raised.value.code == "stream_interrupted"


def test_the_new_answer_resumes_from_its_own_offsets(loss):
    handle = loss.client.handle("sampled")
    *before, last = handle.stream()
    assert list(handle.stream(pickle.loads(pickle.dumps(before[-1].offset)))) == [last]


def test_the_new_answer_resumes_from_its_own_ids(loss):
    arrived = list(subscribe(loss.gateway))
    assert "".join(event["data"].get("text", "") for event in arrived) == loss.answer
    for place, event in enumerate(arrived[:-1], 1):
        assert list(subscribe(loss.gateway, event["id"])) == arrived[place:]


def test_the_new_answers_last_id_stops_an_event_source(loss):
    *_, done = subscribe(loss.gateway)
    reply = loss.gateway.http.get("/v1/requests/sampled/events", headers={"last-event-id": done["id"]})
    assert reply.status_code == 204


def test_a_request_that_comes_afterwards_resumes_from_a_plain_number(loss):
    assert [chunk.text for chunk in loss.client.generate(GREEDY).stream(2)] == [" end"]


def test_an_offset_past_the_end_of_an_answer_is_no_quiet_success(loss):
    with pytest.raises(busload.RequestFailed) as raised:
        list(loss.client.generate(GREEDY).stream(4))
    assert raised.value.code == "stream_interrupted"
