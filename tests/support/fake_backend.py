"""An OpenAI-compatible server on loopback whose next replies a test can script."""

import base64
import json
import select
import threading
import zlib
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from busload.workers.engines.remote.backend import PROBE_TEXT

WIDTH = 8


def vector_of(text, width=WIDTH):
    return np.random.default_rng(zlib.crc32(text.encode())).normal(size=width).astype(np.float32)


def score_of(query, text):
    return zlib.crc32(f"{query}|{text}".encode()) / 2**32


def word(text, **choice):
    """One chunk of a streamed answer."""
    return {"choices": [{"index": 0, "text": text, **choice}]}


def thought(text, field="reasoning"):
    return {"choices": [{"index": 0, "delta": {field: text}}]}


def calling(arguments, name=None, **call):
    """One chunk of a streamed tool call."""
    piece = {"index": 0, "function": {"name": name, "arguments": arguments}, **call}
    return {"choices": [{"index": 0, "delta": {"tool_calls": [piece]}}]}


def finish(reason="stop"):
    return word("", finish_reason=reason)


def status(code, body=None, **headers):
    return lambda call: call.reply(code, body or {}, headers)


def stream(*events, then=None):
    """Send these events, and end the stream properly unless there is something else to do `then`."""

    def reply(call):
        call.begin_stream()
        for event in events:
            call.send_event(event)
        (then or Call.end_stream)(call)

    return reply


def cut(call):
    call.close_connection = True


def hold(call):
    """Say nothing more until the client hangs up."""
    if select.select([call.connection], [], [], 60)[0]:
        call.server.hung_up.set()
    cut(call)


def usual(call):
    """Embed the input, rank the documents, or echo the prompt word by word."""
    body = call.body
    if call.path.partition("?")[0].endswith("/embed"):  # another server's own route
        call.reply(404, {})
        return
    if "documents" in body:
        scores = [score_of(body["query"], text) for text in body["documents"]]
        ranked = sorted(enumerate(scores), key=lambda row: -row[1])
        results = [{"index": index, "relevance_score": score} for index, score in ranked]
        call.reply(200, {"results": results, "usage": {"prompt_tokens": 5 * len(scores)}})
        return
    if "input" in body:
        vectors = [vector_of(text, body.get("dimensions", WIDTH)) for text in body["input"]]
        packed = body.get("encoding_format") == "base64"
        rows = [base64.b64encode(v.tobytes()).decode() if packed else v.tolist() for v in vectors]
        data = [{"index": index, "embedding": row} for index, row in enumerate(rows)]
        usage = {"prompt_tokens": sum(len(text.split()) for text in body["input"])}
        # Backwards, since only the index says which text a vector belongs to.
        call.reply(200, {"data": data[::-1], "usage": usage})
        return
    chat = "messages" in body
    words = [f"{each} " for each in (body["messages"][-1]["content"] if chat else body["prompt"]).split(" ")]
    chunks = [{"choices": [{"delta": {"content": each}}]} if chat else word(each) for each in words]
    usage = {"prompt_tokens": 11, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 3}}
    stream(*chunks, finish(), {"choices": [], "usage": usage})(call)


class Call(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.answer(self)

    def do_GET(self):
        (self.server.down or status(404))(self)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def reply(self, code, body, headers=None):
        content = json.dumps(body).encode()
        self._begin(code, {"content-length": len(content), **(headers or {})})
        self.wfile.write(content)

    def begin_stream(self):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})

    def send_event(self, event):
        """Send an event, or bytes as they are."""
        if not isinstance(event, bytes):
            event = f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def end_stream(self):
        self.send_event(b"data: [DONE]\n\n")
        self.send_event(b"")

    def log_message(self, *args):
        pass

    def _begin(self, code, headers):
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()


class FakeBackend(ThreadingHTTPServer):
    """Answers each call with the next reply in `script`, and after those with `otherwise`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = deque()
        self.otherwise = self.usual
        self.down = None  # while set, the reply to everything
        self.calls = []  # (path, headers, body)
        self.hung_up = threading.Event()
        self._lock = threading.Lock()
        self._spares_probes = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @property
    def bodies(self):
        return [body for _, _, body in self.calls]

    def loaded(self):
        """Forget the calls so far. From now on the worker's probes pass, and are not noted, unless `down`."""
        self.calls.clear()
        self._spares_probes = True

    def usual(self, call):
        usual(call)

    def tokenizer(self, call):
        call.reply(404, {})

    def answer(self, call):
        if self.down:
            reply = self.down
        elif call.path.endswith("tokenize"):
            reply = self.tokenizer
        elif self._spares_probes and PROBE_TEXT in json.dumps(call.body):
            reply = self.usual
        else:
            with self._lock:
                self.calls.append((call.path, call.headers, call.body))
                reply = self.script.popleft() if self.script else self.otherwise
        reply(call)
