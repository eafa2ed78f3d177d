"""Tiny random language models, and a driver that runs a step engine as a worker would."""

import functools
import itertools
from dataclasses import dataclass, field, replace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from busload.kinds.generate import GenerateBody
from busload.workers.engines import generation
from busload.workers.engines.ops.backends import BACKENDS, Backend
from busload.workers.engines.ops.sdpa import SdpaOps
from busload.workers.engines.protocol import Delta, EngineOptions, Item, SavedProgress

END = 256
PROMPTS = [
    "A bus",
    "The kettle is on, and the spoons are in the drawer by the sink.",
    "Z",
    "The kettle is on, and the spoons are in the dishwasher.",
    "Seven stops to go before the last one",
]
_SIZES = {
    "vocab_size": END + 1,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": END,
    "eos_token_id": END,
    "pad_token_id": END,
    "initializer_range": 0.2,  # large enough that a wrong key or position changes the answer
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48, "max_position_embeddings": 128}


def save_tiny_model(folder, model_type, chat_template=None, **config):
    """A model with one token for each byte, so that most characters span several."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **{**_SIZES, **config})
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:  # gains and biases start as ones and zeros, which would hide their loss
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=chat_template
    ).save_pretrained(folder)
    return str(folder)


@functools.lru_cache(maxsize=1)
def _stock(model):
    has_encoder = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    return loader.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def stock_tokens(model, prompt_tokens, max_tokens, **options):
    """What greedy `generate()` gives for one prompt alone."""
    stock, ids = _stock(model), torch.tensor([prompt_tokens])
    output = stock.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, **options
    )
    return output[0, 1 if stock.config.is_encoder_decoder else len(prompt_tokens) :].tolist()


def stock_logits(model, tokens):
    with torch.no_grad():
        return _stock(model)(torch.tensor([tokens])).logits[0]


def stock_logprobs(model, stream):
    """What the stock model makes of the tokens that an answer has."""
    logits = stock_logits(model, stream.prompt_tokens + stream.tokens[:-1])[-len(stream.tokens) :]
    return logits.log_softmax(-1)[range(len(logits)), stream.tokens].tolist()


def logprobs(stream):
    return [entry["logprob"] for delta in stream.deltas for entry in delta.logprobs]


def spoil_token(model, token):
    """Put NaN in its embedding."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, tie_word_embeddings=False)
    stock.get_input_embeddings().weight.data[token] = torch.nan
    stock.save_pretrained(model)
    return model


def running_ahead(monkeypatch):
    """Have a CPU's engines schedule as a GPU's do, on the backend that a T4 has."""

    def open_ops(device, dtype, cores, graphs):
        ops = SdpaOps(device, dtype)
        ops.is_asynchronous = True
        return ops

    monkeypatch.setitem(BACKENDS, "cpu", [Backend(open_ops)])


@dataclass
class Stream:
    number: int
    prompt_tokens: list[int]
    deltas: list[Delta] = field(default_factory=list)

    @property
    def tokens(self):
        return [token for delta in self.deltas for token in delta.token_ids]

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)

    @property
    def last(self):
        return self.deltas[-1]

    def progress(self, deltas):
        sent = Stream(self.number, self.prompt_tokens, self.deltas[:deltas])
        return SavedProgress(sent.tokens, sent.text)


class Driver:
    def __init__(self, model, **options):
        self.engine = generation.load(
            EngineOptions(model, **{"device": "cpu", "dtype": "float32", "threads": 1, **options})
        )
        self.steps = []
        self._numbers = itertools.count()
        self._open = {}

    def prepare(self, adapter="", **body):
        body = GenerateBody.parse({"temperature": 0, "max_tokens": 12, **body})
        slots = self.engine.prepare_for(adapter, body)
        for slot in slots:
            if isinstance(slot, Item) and slot.ready:
                slot.ready.result()
        return slots

    def add_all(self, prompt=None, *, rank=0, progress=None, adapter="", tenant="default", **body):
        streams = []
        for item in self.prepare(adapter, prompt=prompt, **body):
            item.tenant = tenant
            stream = Stream(next(self._numbers), list(item.payload.tokens))
            if last := self.engine.add(
                stream.number, replace(item, adapter=adapter), rank, progress or SavedProgress()
            ):
                stream.deltas.append(last)
            else:
                self._open[stream.number] = stream
            streams.append(stream)
        return streams

    def add(self, prompt=None, **body):
        (stream,) = self.add_all(prompt, **body)
        return stream

    def abort(self, stream):
        self.engine.abort(self._open.pop(stream.number).number)

    def step(self):
        self.steps.append(step := self.engine.step())
        for delta in step.deltas:
            self._open[delta.sequence].deltas.append(delta)
            if delta.finish_reason or delta.error:
                del self._open[delta.sequence]
        return step

    def finish(self):
        for _ in range(5000):
            if not self._open:
                return
            self.step()
        raise AssertionError("the answers never finished")

    def answer(self, prompt=None, **body):
        stream = self.add(prompt, **body)
        self.finish()
        return stream

    def staggered(self, prompts, **body):
        """Each joins a step after the one before it."""
        streams = []
        for prompt in prompts:
            streams.append(self.add(prompt, **body))
            self.step()
        self.finish()
        return streams
