"""The fastest path on a CPU: a packed row through ONNX Runtime, in one call that never takes the GIL."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import onnxruntime
import torch
from transformers import PreTrainedModel

from busload.batching.packing import even_parts
from busload.workers.engines.encoder.paths.graph import Rehearse, write_graph
from busload.workers.engines.encoder.paths.on_torch import EncoderOutput, in_item_order
from busload.workers.engines.encoder.paths.row import Head, PackedRow
from busload.workers.engines.encoder.tokens import Tokenized
from busload.workers.engines.hardware.cores import CoreShare
from busload.workers.engines.hardware.onnx_graph import open_session, run

# Each of the two sessions holds a copy of the layers. Past this size torch is about as fast, with no copy.
_MOST_BYTES = 2**29
# A split that keeps the cores less busy than this loses to sharing each operator.
_LEAST_BUSY = 2 / 3


class OnnxPath:
    """Each core takes a part of the batch through all the layers alone, so no core waits for another.

    Only a batch that splits badly, such as a single text, has all the cores share each operator.
    """

    name = "packed on ONNX Runtime"
    allowance = 0

    def __init__(
        self, backbone: PreTrainedModel, head: Head, cores: CoreShare, rehearse: Rehearse | None
    ) -> None:
        """It runs in int8 if `rehearse` is given."""
        if backbone.num_parameters(exclude_embeddings=True) * (1 if rehearse else 4) > _MOST_BYTES:
            raise NotImplementedError(f"its layers take more than {_MOST_BYTES // 2**20} MiB")
        graph = write_graph(backbone, rehearse, first_token_only=head.reads_first_token_only)
        # Keeping only these lets torch's copy of the layers go.
        self._embeddings = backbone.get_submodule("embeddings")
        self._head = head
        self._cores = cores
        self._alone = open_session(graph, threads=1)
        self._together = open_session(graph, threads=cores.most) if cores.most > 1 else self._alone
        self._pool = ThreadPoolExecutor(cores.most, thread_name_prefix="busload-encoder")

    def answer(self, batch: Sequence[Tokenized]) -> EncoderOutput:
        # What is left for torch is tiny, and its idle threads would spin on the cores that the layers need.
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        threads = self._cores.claim()
        lengths = [len(item.ids) for item in batch]
        first, *others = parts = even_parts(lengths, threads)
        slowest = max(sum(lengths[index] for index in part) for part in parts)
        if threads == self._cores.most and sum(lengths) < _LEAST_BUSY * threads * slowest:
            return EncoderOutput(self._forward(self._together, batch).numpy())
        forward = partial(self._forward, self._alone)
        elsewhere = self._pool.map(forward, [[batch[index] for index in part] for part in others])
        return EncoderOutput(in_item_order([forward([batch[index] for index in first]), *elsewhere], parts))

    def close(self) -> None:
        self._pool.shutdown()

    @torch.inference_mode()
    def _forward(self, session: onnxruntime.InferenceSession, batch: Sequence[Tokenized]) -> torch.Tensor:
        row = PackedRow.of(batch, self._embeddings, torch.device("cpu"))
        if not hasattr(self._embeddings, "token_type_embeddings"):
            row.inputs.pop("token_type_ids", None)  # DistilBERT's tokenizer can give what its model ignores
        bounds = row.bounds.long().numpy()
        inputs = {"states": self._embeddings(**row.inputs).numpy(), "starts": bounds[:-1], "ends": bounds[1:]}
        (states,) = run(session, inputs)
        return self._head(torch.from_numpy(states[0]), row, batch[0])
