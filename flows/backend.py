"""An `onnx.backend`: a model is compiled at its own precision, verified, and run on the simulator."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend import base

from ..data.errors import DeviceFaultError, ErrorCode, InvalidInputError
from ..data.options.job import Job
from ..data.options.shapes import ANY_SIZE, Dim, contains_size, parse_shapes
from ..data.storage.store import Store
from ..data.tables.findings import Finding
from ..data.tables.plan_kind import PlanKind
from ..data.tensors.dtypes import ONNX_NAMES
from ..simulator.host.diagnosis import Diagnosis
from ..simulator.host.runtime import Runtime
from ..tasks.execution.runner import run_pipeline
from ..tasks.ingest.schemas import NEWEST_OPSET
from ..tasks.lower.importer.errors import ConstantInputsRequiredError
from ..tasks.simulate.drivers import NumericDriver

Arrays = dict[str, np.ndarray]
_MAX_CACHED_PLANS = 8
_WEIGHT_FILE_NAME = "npuflow-backend.weights"  # must differ from the external data locations in users' models


def _raise_errors(findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.severity == "error":
            error_type = InvalidInputError if finding.code == ErrorCode.BAD_DATA else DeviceFaultError
            raise error_type(ErrorCode(finding.code), finding.message)


def _build_value_infos(arrays: Arrays) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]


def _write_external_tensor(tensor: onnx.TensorProto, weights: BinaryIO) -> onnx.TensorProto:
    """Append the data of `tensor` to `weights`, and return a tensor that references it."""
    if not tensor.HasField("raw_data"):
        return tensor
    reference = onnx.TensorProto(
        name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location="EXTERNAL"
    )
    external_data = {
        "location": _WEIGHT_FILE_NAME,
        "offset": weights.tell(),
        "length": weights.write(tensor.raw_data),
    }
    for key, value in external_data.items():
        reference.external_data.add(key=key, value=str(value))
    return reference


def _save_model(path: Path, model: onnx.ModelProto, variables: Arrays, constants: Arrays) -> None:
    """Save `model` for these inputs. `onnx.save` would need a copy of all its weights in memory."""
    source = model.graph
    with path.with_name(_WEIGHT_FILE_NAME).open("wb") as weights:
        initializers = [_write_external_tensor(tensor, weights) for tensor in source.initializer]
    graph = onnx.GraphProto(
        node=source.node,
        input=_build_value_infos(variables),
        output=source.output,
        initializer=[
            *initializers,
            *(numpy_helper.from_array(array, name) for name, array in constants.items()),
        ],
        sparse_initializer=source.sparse_initializer,
    )
    saved_model = onnx.ModelProto(graph=graph, opset_import=model.opset_import, functions=model.functions)
    path.write_bytes(saved_model.SerializeToString())


class _CompiledPlan:
    """A compiled model. Its store is a temporary directory with the same lifetime, so it needs no lease."""

    def __init__(self, save: Callable[[Path], None], options: Mapping[str, Any]) -> None:
        self._memory_lock = Lock()  # all runs of a static plan share one device memory
        self._directory = TemporaryDirectory(prefix="npuflow-", ignore_cleanup_errors=True)
        directory = Path(self._directory.name)
        try:
            save(directory / "model.onnx")
            # `pure_data_type` makes the `weights` stage run.
            job, store = (
                Job(**options, model=directory / "model.onnx", pure_data_type="zero"),
                Store(directory),
            )
            pipeline = run_pipeline(job, store, until="verify")
            tables = pipeline.tables
            _raise_errors(tables.collect_rows(Finding))
            self._load_runtime = partial(Runtime, tables, job, pipeline.chip)
            self._static_driver = (
                None if tables.plan_kind is PlanKind.DYNAMIC_SHAPES else self._create_driver()
            )
        except BaseException as error:
            self._directory.cleanup()
            if isinstance(error, InvalidInputError) and error.code == ErrorCode.MISSING_WEIGHTS:
                message = (
                    "The model references external data. Load it with onnx.load(load_external_data=True)."
                )
                raise InvalidInputError(error.code, message) from None
            raise

    def _create_driver(self, inputs: Sequence[np.ndarray] | None = None) -> NumericDriver:
        runtime = self._load_runtime(inputs)
        return NumericDriver(runtime, Diagnosis(runtime))

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        driver = self._static_driver or self._create_driver(inputs)
        with self._memory_lock:
            _raise_errors(list(driver.diagnosis.diagnose_failure(driver.run_batch(inputs))))
            return driver.read_outputs()


def _validate_input(
    info: onnx.ValueInfoProto, value: Any, override_dims: tuple[Dim, ...] | None
) -> np.ndarray:
    """Return `value` as an array. `override_dims`, from `input_shape`, take precedence over the model's."""
    declared = info.type.tensor_type
    if declared.elem_type not in ONNX_NAMES:
        message = f"Input {info.name!r} is not a tensor of numbers. Export the model with tensor inputs."
        raise InvalidInputError(ErrorCode.UNSUPPORTED_TYPE, message)
    if isinstance(value, onnx.TensorProto) and value.data_location == onnx.TensorProto.EXTERNAL:
        message = f"Input {info.name!r} references external data. Load it, and pass the array."
        raise InvalidInputError(ErrorCode.WRONG_INPUT_TYPE, message)
    array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    if array.dtype.name != (dtype := ONNX_NAMES[declared.elem_type]):
        raise InvalidInputError(
            ErrorCode.WRONG_INPUT_TYPE, f"Input {info.name!r} takes {dtype}, not {array.dtype}. Convert it."
        )
    model_dims = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else ANY_SIZE
        for dim in declared.shape.dim
    ]
    dims = model_dims if override_dims is None else override_dims
    is_valid = len(dims) == array.ndim and all(map(contains_size, dims, array.shape, strict=False))
    if not is_valid and (override_dims is not None or declared.HasField("shape")):
        expected = ", ".join(map(str, dims))
        message = f"Input {info.name!r} takes shape [{expected}], not {list(array.shape)}. Reshape it."
        raise InvalidInputError(ErrorCode.WRONG_INPUT_SHAPE, message)
    return array.astype(dtype, copy=False)


class PreparedModel(base.BackendRep):
    """Compiles when it is run: once for each set of input shapes, and of input values that determine shapes.

    With ranges in `input_shape`, one plan with dynamic shapes serves all shapes.
    """

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self.shape_overrides = parse_shapes(options.get("input_shape"))
        executor = {} if self.shape_overrides else {"executor": "static"}
        self.model, self.options = model, {"precision_mode_v2": "origin", **executor, **options}
        initializer_names = {tensor.name for tensor in model.graph.initializer}
        self.inputs = [info for info in model.graph.input if info.name not in initializer_names]
        self.constant_inputs: set[str] = set()  # the inputs whose values determine shapes
        self._output_type = base.namedtupledict("Outputs", [info.name for info in model.graph.output])
        self._plans: dict[object, _CompiledPlan] = {}

    def _parse_inputs(self, inputs: Any) -> Arrays:
        names = [info.name for info in self.inputs]
        if isinstance(inputs, Mapping):
            values = [inputs[name] for name in names] if set(inputs) == set(names) else None
        else:
            values = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
        if values is None or len(values) != len(names):
            message = f"The model's inputs are {names}. Give one array for each."
            raise InvalidInputError(ErrorCode.WRONG_INPUT_COUNT, message)
        pairs = zip(self.inputs, values, strict=True)
        return {
            info.name: _validate_input(info, array, self.shape_overrides.get(info.name))
            for info, array in pairs
        }

    def _run_plan(self, arrays: Arrays) -> list[np.ndarray]:
        constants = {name: array for name, array in arrays.items() if name in self.constant_inputs}
        variables = {name: array for name, array in arrays.items() if name not in constants}
        static_arrays = {name: array for name, array in arrays.items() if name not in self.shape_overrides}
        key = tuple(
            (array.shape, name in constants and array.tobytes()) for name, array in static_arrays.items()
        )
        plan = self._plans.pop(key, None) or _CompiledPlan(
            lambda path: _save_model(path, self.model, variables, constants), self.options
        )
        self._plans = dict([*self._plans.items(), (key, plan)][-_MAX_CACHED_PLANS:])
        return plan.run(list(variables.values()))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are arrays in the model's order, or by name. Raises Refusal for what cannot be run."""
        arrays = self._parse_inputs(inputs)
        while True:
            try:
                outputs = self._run_plan(arrays)
            except ConstantInputsRequiredError as error:
                if (
                    self.constant_inputs.issuperset(error.input_names)
                    or self.shape_overrides.keys() & error.input_names
                ):
                    raise
                self.constant_inputs.update(error.input_names)
            else:
                return self._output_type(*outputs)


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Keywords are options of a `Job`, such as `soc_version` or `schedule`."""
        if not cls.supports_device(device):
            raise InvalidInputError(
                ErrorCode.BAD_FLAG, f"npuflow simulates on the CPU, not on {device}. Use device='CPU'."
            )
        # ONNX's test runner passes each case's tolerances along.
        return PreparedModel(
            model, {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", NEWEST_OPSET))
        graph = onnx.GraphProto(node=[node], input=_build_value_infos(arrays), output=outputs)
        return cls.run_model(onnx.ModelProto(graph=graph, opset_import=[opset]), arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
