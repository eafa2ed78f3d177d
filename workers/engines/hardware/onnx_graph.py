"""Write an ONNX graph operator by operator, and run it on the CPU with ONNX Runtime."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import DTypeLike, NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

_OPERATOR_SETS = {"": 21, "com.microsoft": 1}


class Graph:
    """A graph being written. Values are named by strings; anything else in place of one becomes a constant.

    An operator outside the standard is named with its domain, as in `com.microsoft.FastGelu`. An optional
    input that is left out is "".
    """

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []
        self._names = (f"v{number}" for number in itertools.count())

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        """A size that varies is given as a word, such as "tokens"."""
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, next(self._names)))
        return self._constants[-1].name

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_with_outputs(1, operator, *inputs, **attributes)[0]

    def add_with_outputs(self, outputs: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        domain, _, name = operator.rpartition(".")
        given = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        made = [next(self._names) for _ in range(outputs)]
        self._nodes.append(helper.make_node(name, given, made, domain=domain, **attributes))
        return made

    def subgraph(self, write: Callable[[str], str]) -> onnx.GraphProto:
        """The body of an operator such as SequenceMap: what `write` adds, from one float32 value to one."""
        outer, self._nodes = self._nodes, []
        given = next(self._names)
        made = write(given)
        inner, self._nodes = self._nodes, outer
        return helper.make_graph(inner, given, [_floats(given)], [_floats(made)])

    def serialize(self, *outputs: str) -> bytes:
        """The outputs are float32, and a session gives them in this order."""
        made = [_floats(output) for output in outputs]
        graph = helper.make_graph(self._nodes, "busload", self._inputs, made, self._constants)
        operators = [helper.make_opsetid(*pair) for pair in _OPERATOR_SETS.items()]
        return bytes(helper.make_model(graph, opset_imports=operators, ir_version=10).SerializeToString())


def open_session(graph: bytes, threads: int) -> onnxruntime.InferenceSession:
    """A session holds its own copy of the constants. Several threads may run it at once."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The graph is already fused by hand, and the optimiser's SkipLayerNormalization is slower than its parts.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it would keep a plan for every shape of batch
    options.log_severity_level = 4  # errors are raised as well
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def run(session: onnxruntime.InferenceSession, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """Every output, from one call that does not hold the GIL."""
    try:
        return list(session.run(None, inputs))
    except Exception as error:
        if "Failed to allocate" in str(error) or "bad_alloc" in str(error):
            raise MemoryError("ONNX Runtime ran out of memory") from error
        raise


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
