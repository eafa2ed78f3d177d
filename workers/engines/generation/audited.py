"""Generation on a ladder. After a failed audit, a safer engine takes over as it would from a dead worker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from busload.batching.fairness import Rank
from busload.errors import InvalidRequest, ItemError
from busload.kinds.generate import GenerateBody
from busload.workers.engines.generation import prompts
from busload.workers.engines.generation.answer import text_context
from busload.workers.engines.generation.chat.format import ChatFormat
from busload.workers.engines.generation.checkpoint import ModelCheckpoint
from busload.workers.engines.generation.grammar.compiler import GrammarCompiler
from busload.workers.engines.generation.grammar.vocabulary import Vocabulary
from busload.workers.engines.generation.rungs import GenerationPath, GenerationRungs
from busload.workers.engines.hardware.holdings import held_bytes
from busload.workers.engines.ladder import Ladder
from busload.workers.engines.locks import DEVICE
from busload.workers.engines.protocol import Delta, EngineOptions, Item, SavedProgress, Step
from busload.workers.engines.reloading import Reloadable, Reopen

_BANNED = -1e4  # finite, in case a constraint allows nothing else


@dataclass(slots=True)
class _Sent:
    """An unfinished answer, as far as its reader has it."""

    item: Item
    rank: Rank
    token_ids: list[int]
    texts: list[str]
    thoughts: list[str]

    def progress(self) -> SavedProgress:
        return SavedProgress(self.token_ids, "".join(self.texts), "".join(self.thoughts))


class AuditedEngine(Reloadable):
    def __init__(
        self,
        checkpoint: ModelCheckpoint,
        rungs: GenerationRungs,
        ladder: Ladder[GenerationPath],
        vocabularies: Mapping[ChatFormat, Vocabulary | None] = {},
    ) -> None:
        held = held_bytes(ladder, checkpoint.device)
        self.info = replace(ladder.path.info, ladder=ladder, memory_bytes=held)
        self._checkpoint = checkpoint
        self._rungs = rungs
        self._ladder: Ladder[GenerationPath] = ladder
        self._first_capacity = ladder.path.capacity  # `prepare` may run while there is no path
        by_chat = {each.chat: each for each in (checkpoint, *checkpoint.adapter_views.values())}
        self._compilers = {
            chat: GrammarCompiler(each, vocabularies.get(chat)) for chat, each in by_chat.items()
        }
        self._words = checkpoint.vocabulary * len(by_chat)
        self._sent: dict[int, _Sent] = {}

    def prepare(self, body: GenerateBody) -> list[Item | ItemError]:
        return self.prepare_for("", body)

    def prepare_for(self, adapter: str, body: GenerateBody) -> list[Item | ItemError]:
        checkpoint = self._checkpoint.for_adapter(adapter)
        vocabulary = checkpoint.vocabulary
        if (token := max(body.logit_bias, default=0)) >= vocabulary:
            message = f"logit_bias names the token {token}, but this model's ids end at {vocabulary - 1}"
            raise InvalidRequest(message, param="logit_bias")
        if checkpoint.banned_tokens:
            biases = dict.fromkeys(checkpoint.banned_tokens, _BANNED) | body.logit_bias
            body = body.model_copy(update={"logit_bias": biases})
        slots = prompts.prepare(body, checkpoint, self._first_capacity)
        choices = tuple(body.structured_outputs.get("choice", ())) if body.structured_outputs else ()
        return [
            self._with_grammar(slot, choices, checkpoint) if isinstance(slot, Item) else slot
            for slot in slots
        ]

    def add(self, sequence: int, item: Item, rank: Rank, progress: SavedProgress) -> Delta | None:
        fitted = prompts.fit(item, self._checkpoint, self._ladder.path.capacity)
        if isinstance(fitted, ItemError):
            return Delta(sequence, error=fitted)
        last = self._ladder.path.add(sequence, fitted, rank, progress)
        if last is None:
            self._sent[sequence] = _Sent(
                item, rank, list(progress.token_ids), [progress.text], [progress.reasoning]
            )
        return last

    def abort(self, sequence: int) -> None:
        self._sent.pop(sequence, None)
        self._ladder.path.abort(sequence)

    def waiting(self, rank: Rank) -> int:
        return self._ladder.path.waiting(rank)

    def kv_usage(self) -> float | None:
        return self._ladder.path.kv_usage()

    def step(self) -> Step:
        audit = self._ladder.path.audit
        with DEVICE:
            step = self._ladder.path.step()
            distance = audit.take()
        if distance is not None and not self._ladder.passes_audit(distance):
            self._ladder.fall_back(distance)
            return self._resume()
        if step.tokens and self._ladder.audit_is_due(step.tokens, audit.tokens):
            audit.requested = True
        for delta in step.deltas:
            if delta.finish_reason or delta.error:
                del self._sent[delta.sequence]
            else:
                sent = self._sent[delta.sequence]
                sent.token_ids += delta.token_ids
                sent.texts.append(delta.text)
                sent.thoughts.append(delta.reasoning)
        return step

    def _close(self) -> None:
        for compiler in self._compilers.values():
            compiler.close()
        self._sent.clear()
        self._ladder.close()
        del self._rungs  # they hold the probes' logits, on the device

    def _suspended(self) -> Reopen:
        checkpoint, rungs = self._checkpoint, self._rungs
        vocabularies = {chat: compiler.vocabulary for chat, compiler in self._compilers.items()}
        reopen_ladder = self._ladder.suspended()

        def reopen(options: EngineOptions) -> AuditedEngine:
            rungs.grant(options.memory_bytes)
            return AuditedEngine(checkpoint, rungs, reopen_ladder(), vocabularies)

        return reopen

    def _with_grammar(self, item: Item, choices: tuple[str, ...], checkpoint: ModelCheckpoint) -> Item:
        prompt: prompts.Prompt = item.payload
        if prompt.grammar is None:
            return item
        context = text_context(prompt, checkpoint)
        begins_text = not (context and checkpoint.decode(context))
        names = ("response_format", "structured_outputs")
        param = next((name for name in names if getattr(prompt.body, name)), "tools")
        is_only_text = not (prompt.shape and (prompt.shape.thinking or prompt.shape.calling))
        source = choices if choices and is_only_text else prompt.grammar
        compiled = self._compilers[checkpoint.chat].compile(source, begins_text=begins_text, param=param)
        return replace(item, payload=replace(prompt, compiled=compiled), ready=compiled)

    def _resume(self) -> Step:
        """Nothing of the old cache is kept, and the new path's first step is audited too."""
        unfinished, self._sent = self._sent, {}
        self._ladder.path.audit.requested = True
        ends = (
            self.add(number, sent.item, sent.rank, sent.progress()) for number, sent in unfinished.items()
        )
        return Step([last for last in ends if last])
