"""Write an ONNX graph operator by operator, and run it on the CPU with ONNX Runtime."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

_OPERATOR_SETS = {"": 23, "com.microsoft": 1}
_MOST_INLINE = 2**16  # bytes; larger constants stay outside the serialised graph, which cannot pass 2 GiB


class WrittenGraph(NamedTuple):
    model: bytes
    weights: dict[str, NDArray[Any]]


class Graph:
    """A graph being written. Values are named by strings; anything else in place of one becomes a constant.

    An operator outside the standard is named with its domain, as in `com.microsoft.FastGelu`. An optional
    input that is left out is "".
    """

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._weights: dict[str, NDArray[Any]] = {}
        self._names = (f"v{number}" for number in itertools.count())

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str] | None) -> str:
        """A size that varies is given as a word, such as "tokens"."""
        self._inputs.append(_value(name, dtype, shape))
        return name

    def input_list(self, name: str, dtype: DTypeLike) -> str:
        """A sequence of arrays, which is fed through `flattened`: an `InPlaceSession` takes only arrays."""
        sizes = self.input(f"{name} sizes", np.int64, ["arrays"])
        shapes = self.add("SplitToSequence", self.input(f"{name} shapes", np.int64, None), keepdims=0)
        arrays = self.add("SplitToSequence", self.input(name, dtype, ["numbers"]), sizes)
        body = self.subgraph(partial(self.add, "Reshape"), (dtype, np.int64), dtype)
        return self.add("SequenceMap", arrays, shapes, body=body)

    def constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        name = next(self._names)
        if array.nbytes <= _MOST_INLINE:
            self._constants.append(numpy_helper.from_array(array, name))
            return name
        self._weights[name] = np.ascontiguousarray(array)
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        stub = TensorProto(name=name, dims=array.shape, data_type=element, data_location=TensorProto.EXTERNAL)
        stub.external_data.add(key="location", value=name)
        self._constants.append(stub)
        return name

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_with_outputs(1, operator, *inputs, **attributes)[0]

    def add_with_outputs(self, outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        domain, _, name = operator.rpartition(".")
        given = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        made = [next(self._names) for _ in range(outputs)]
        self._nodes.append(helper.make_node(name, given, made, domain=domain, **attributes))
        return made

    def subgraph(
        self,
        write: Callable[..., str],
        takes: Sequence[DTypeLike] = (np.float32,),
        gives: DTypeLike = np.float32,
    ) -> onnx.GraphProto:
        """The body of an operator such as SequenceMap: what `write` adds, and its values' dtypes."""
        outer, self._nodes = self._nodes, []
        given = [_value(next(self._names), dtype) for dtype in takes]
        made = write(*(value.name for value in given))
        inner, self._nodes = self._nodes, outer
        return helper.make_graph(inner, made, given, [_value(made, gives)])

    def serialize(self, *outputs: str) -> WrittenGraph:
        """The outputs are float32, and a session gives them in this order."""
        made = [_value(output, np.float32) for output in outputs]
        graph = helper.make_graph(self._nodes, "busload", self._inputs, made, self._constants)
        operators = [helper.make_opsetid(*pair) for pair in _OPERATOR_SETS.items()]
        model = helper.make_model(graph, opset_imports=operators, ir_version=10)
        return WrittenGraph(model.SerializeToString(), self._weights)


def open_session(graph: WrittenGraph, threads: int) -> onnxruntime.InferenceSession:
    """A session holds its own copy of the constants. Several threads may run it at once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The graph is already fused by hand, and the optimiser's SkipLayerNormalization is slower than its parts.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it would keep a plan for every shape of batch
    options.log_severity_level = 4  # errors are raised as well
    options.add_session_config_entry("session.force_spinning_stop", "1")
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in graph.weights.values()]
    if weights:
        options.add_external_initializers(list(graph.weights), weights)
    return onnxruntime.InferenceSession(graph.model, options, providers=["CPUExecutionProvider"])


def run(session: onnxruntime.InferenceSession, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """Every output, from one call that does not hold the GIL."""
    with _memory_errors():
        return list(session.run(None, inputs))


class InPlaceSession:
    """Runs a graph that changes some arrays where they lie. Each is named as an input, and as an output."""

    def __init__(
        self, session: onnxruntime.InferenceSession, arrays: Mapping[tuple[str, str], NDArray[Any]]
    ) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._result = session.get_outputs()[0].name
        self._binding.bind_output(self._result)
        self._values = {
            names: onnxruntime.OrtValue.ortvalue_from_numpy(each) for names, each in arrays.items()
        }
        for (given, made), value in self._values.items():
            self._binding.bind_ortvalue_input(given, value)
            self._binding.bind_ortvalue_output(made, value)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """The graph's first output."""
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output(self._result)  # or it would be written over the last run's
        with _memory_errors():
            self._session.run_with_iobinding(self._binding)
        result: NDArray[Any] = self._binding.get_outputs_as_ortvaluevector()[0].numpy()
        return result


def flattened(name: str, arrays: Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The inputs that feed a `Graph.input_list` with arrays of one rank."""
    return {
        name: np.concatenate([array.ravel() for array in arrays]),
        f"{name} sizes": np.array([array.size for array in arrays]),
        f"{name} shapes": np.array([array.shape for array in arrays]),
    }


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "Failed to allocate" in str(error) or "bad_alloc" in str(error):
            raise MemoryError("ONNX Runtime ran out of memory") from error
        raise


def _value(name: str, dtype: DTypeLike, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
