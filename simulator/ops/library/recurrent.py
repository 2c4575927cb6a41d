"""RNN, GRU and LSTM, each as one kernel over the whole sequence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ....data.tensors.formats import FRACTAL, ceil_div, round_up
from ..base import (
    Attrs,
    AxisMap,
    Invalid,
    InvalidDataError,
    Op,
    Operand,
    Operands,
    get_common_dtype,
    select_outputs,
)
from ..cost.describe import describe_product
from ..registry import find_op, register, register_work_classes
from ..work import KernelCall, Product, Work, count_vector_cycles, sum_bytes
from .matmul import get_matrix_dims

Activation = Callable[[np.ndarray], np.ndarray]

# The parameters that each activation takes from the node's lists, and their defaults.
_PARAMETERS = {
    "Relu": {}, "Tanh": {}, "Sigmoid": {}, "Softsign": {}, "Softplus": {},
    "LeakyRelu": {"alpha": 0.01}, "ThresholdedRelu": {"alpha": 1.0}, "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0}, "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}  # fmt: skip
_CANONICAL_NAMES = {name.lower(): name for name in _PARAMETERS}

GATE_PASSES = 8


def _apply_activation(name: str, parameters: Attrs, x: np.ndarray) -> np.ndarray:
    if name == "Affine":
        return parameters["alpha"] * x + parameters["beta"]
    if name == "ScaledTanh":
        return parameters["alpha"] * np.tanh(parameters["beta"] * x)
    op = find_op(name)
    assert op
    return op.compute(parameters, x)


def _build_activations(attrs: Attrs) -> list[Activation]:
    values = {key: iter(attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    activations = []
    for name in attrs["activations"]:
        parameters = {key: next(values[key], default) for key, default in _PARAMETERS[name].items()}
        activations.append(partial(_apply_activation, name, parameters))
    return activations


def _apply_clip(attrs: Attrs, x: np.ndarray) -> np.ndarray:
    return np.clip(x, -attrs["clip"], attrs["clip"]) if "clip" in attrs else x


def scan_steps(compute_step: Callable[..., Any], state: list[Any], sequence: Any, *others: Any) -> list[Any]:
    """Advance `state` by `compute_step(state, *elements)` along the first axis of the sequences.

    Return the history of each part of the state, which starts with its initial value.
    """
    if not isinstance(sequence, np.ndarray):
        return sequence.scan_steps(compute_step, state, *others)
    history = [state]
    for elements in zip(sequence, *others, strict=True):
        history.append(compute_step(history[-1], *elements))
    return [np.stack(parts) for parts in zip(*history, strict=True)]


class _Recurrent(Op):
    inputs = ("x", "w", "r", "bias?", "lengths?", "initial_h?")
    unit = "cube"
    optional_outputs = True
    gates = states = 1
    default_activations: tuple[str, ...]  # for one direction

    def get_directions(self, attrs: Attrs) -> list[int]:
        return {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}.get(attrs["direction"], [])

    def upgrade(self, attrs: Attrs, version: int, outputs: int) -> Attrs:
        count = len(self.default_activations) * len(self.get_directions(attrs))
        requested_names = attrs.get("activations") or self.default_activations * 2
        names = [_CANONICAL_NAMES.get(name.lower()) for name in requested_names[:count]]
        if not count or len(names) < count or None in names:
            raise Invalid("direction or activations has a value that ONNX does not define")
        return attrs | {"activations": names}

    def infer(self, attrs: Attrs, x: Operand, *others: Any) -> list[Operand]:
        if x.rank != 3 or others[1].rank != 3:
            raise Invalid(f"input {list(x.shape)} and the recurrence weights must have rank 3")
        order = -1 if attrs.get("layout") else 1
        steps, batch = x.shape[:2][::order]
        direction_count, hidden = len(self.get_directions(attrs)), others[1].shape[2]
        width, state = self.gates * hidden, (*(direction_count, batch)[::order], hidden)
        weights = [(direction_count, *dims) for dims in ((width, x.shape[2]), (width, hidden), (2 * width,))]
        expected_shapes = [*weights, (batch,), state, state, (direction_count, 3 * hidden)]
        for port, (operand, shape) in enumerate(zip(others, expected_shapes, strict=False), 1):
            if operand and operand.shape != shape:
                raise Invalid(
                    f"input {self.input_name(port)!r} has shape {list(operand.shape)}, expected {list(shape)}"
                )
        dtype = get_common_dtype(x, *others[:3], *others[4:])
        outer = (batch, steps, direction_count) if attrs.get("layout") else (steps, direction_count, batch)
        states = [Operand(state, dtype)] * self.states
        return select_outputs(attrs, [Operand((*outer, hidden), dtype), *states])

    def product(self, attrs: Attrs, inputs: Operands, output: Operand) -> Product:
        """Time steps cannot share a fractal, because each depends on the previous one."""
        x, (direction_count, width, hidden) = inputs[0], inputs[2].shape
        steps, batch = x.shape[:2][:: -1 if attrs.get("layout") else 1]
        return Product(direction_count, max(1, steps) * round_up(batch, FRACTAL), width, x.shape[2] + hidden)

    def compute_step(
        self, attrs: Attrs, projection: Any, state: Any, weights: Any, activations: list[Activation]
    ) -> Any:
        """Return the next state. `projection` is this step's input times W, plus the input bias."""
        r, bias, _ = weights
        return [activations[0](_apply_clip(attrs, projection + state[0] @ r + bias))]

    def _advance_state(
        self,
        attrs: Attrs,
        weights: Any,
        activations: list[Activation],
        state: Any,
        projection: Any,
        running: Any = None,
    ) -> Any:
        """A sequence that is not `running` keeps its state."""
        next_state = self.compute_step(attrs, projection, state, weights, activations)
        if running is None:
            return next_state
        return [np.where(running, new, old) for new, old in zip(next_state, state, strict=True)]

    def compute(self, attrs: Attrs, x: np.ndarray, w: np.ndarray, r: np.ndarray, *others: Any) -> Any:
        bias, lengths, initial_h, initial_c, peepholes, *_ = *others, *[None] * 5
        initial = [initial_h, initial_c]
        if attrs.get("layout"):
            x, initial = x.swapaxes(0, 1), [part if part is None else part.swapaxes(0, 1) for part in initial]
        (steps, batch, _), (direction_count, width, hidden) = x.shape, r.shape
        lengths = np.full(batch, steps) if lengths is None else lengths
        if not 0 <= lengths.min() <= lengths.max() <= steps:
            raise InvalidDataError(f"sequence lengths {lengths.tolist()} must be between 0 and {steps}")
        bias = np.zeros((direction_count, 2 * width), x.dtype) if bias is None else bias
        zeros = np.zeros((direction_count, batch, hidden), x.dtype)
        initial_state = [zeros if part is None else part for part in initial[: self.states]]
        all_activations, sequences, last_states = _build_activations(attrs), [], []
        running = (np.arange(steps)[:, None] < lengths)[..., None]
        masks = [] if running.all() else [running]
        for direction, order in enumerate(self.get_directions(attrs)):
            input_bias, state_bias = bias[direction, :width], bias[direction, width:]
            projection = x.reshape(steps * batch, x.shape[2]) @ w[direction].T + input_bias
            weights = (r[direction].T, state_bias, None if peepholes is None else peepholes[direction])
            activations = all_activations[direction * len(self.default_activations) :]
            histories = scan_steps(
                partial(self._advance_state, attrs, weights, activations),
                [part[direction] for part in initial_state],
                *(array[::order] for array in (projection.reshape(steps, batch, width), *masks)),
            )
            sequence = histories[0][1:][::order]
            sequences.append(np.where(running, sequence, 0) if masks else sequence)
            last_states.append([np.where(lengths[:, None] > 0, history[-1], 0) for history in histories])
        sequence, last = np.stack(sequences, 1), [np.stack(parts) for parts in zip(*last_states, strict=True)]
        if attrs.get("layout"):
            sequence, last = sequence.transpose(2, 0, 1, 3), [part.swapaxes(0, 1) for part in last]
        return select_outputs(attrs, [sequence, *last])

    def map_axis(
        self, attrs: Attrs, inputs: Operands, outputs: Operands, port: int, axis: int
    ) -> AxisMap | None:
        batch_axis = 0 if attrs.get("layout") else 1
        input_axes = [batch_axis, None, None, None, 0, batch_axis, batch_axis, None]
        if input_axes[port] != axis:
            return None
        return AxisMap(input_axes, [batch_axis * (output.rank - 2) for output in outputs])


class RNN(_Recurrent):
    name = "RNN"
    default_activations = ("Tanh",)


class GRU(_Recurrent):
    name = "GRU"
    gates, default_activations = 3, ("Sigmoid", "Tanh")

    def compute_step(
        self, attrs: Attrs, projection: Any, state: Any, weights: Any, activations: list[Activation]
    ) -> Any:
        (r, bias, _), h = weights, state[0]
        split = 2 * h.shape[1]
        gate_sums = projection[:, :split] + h @ r[:, :split] + bias[:split]
        update, reset = np.hsplit(activations[0](_apply_clip(attrs, gate_sums)), 2)
        if attrs["linear_before_reset"]:
            recurrence = reset * (h @ r[:, split:] + bias[split:])
        else:
            recurrence = (reset * h) @ r[:, split:] + bias[split:]
        candidate = activations[1](_apply_clip(attrs, projection[:, split:] + recurrence))
        return [(1 - update) * candidate + update * h]


class LSTM(_Recurrent):
    name = "LSTM"
    inputs = (*_Recurrent.inputs, "initial_c?", "peepholes?")
    gates, states, default_activations = 4, 2, ("Sigmoid", "Tanh", "Tanh")

    def compute_step(
        self, attrs: Attrs, projection: Any, state: Any, weights: Any, activations: list[Activation]
    ) -> Any:
        (r, bias, peepholes), (h, cell) = weights, state
        input_sum, output_sum, forget_sum, cell_sum = np.hsplit(projection + h @ r + bias, 4)

        def compute_gate(total: np.ndarray, index: int) -> np.ndarray:
            total = total if peepholes is None else total + peepholes.reshape(3, -1)[index] * cell
            return activations[0](_apply_clip(attrs, total))

        input_gate = compute_gate(input_sum, 0)
        forget_gate = 1 - input_gate if attrs["input_forget"] else compute_gate(forget_sum, 2)
        cell = forget_gate * cell + input_gate * activations[1](_apply_clip(attrs, cell_sum))
        return [compute_gate(output_sum, 1) * activations[2](cell), cell]


def describe_recurrence(call: KernelCall) -> Work:
    """Each time step multiplies one batch by all weights, after the previous step."""
    sequence = call.inputs[0]
    step_count, batch, _ = get_matrix_dims(sequence)
    weights = tuple([tensor for tensor in call.inputs[1:3] if len(tensor.shape) > 1])
    gate_width = max(get_matrix_dims(weights[0])[1:])
    k = ceil_div(sum([tensor.size for tensor in weights]), gate_width)
    product = Product(1, step_count * round_up(batch, FRACTAL), gate_width, k)
    work = describe_product(call, sequence, product, sum_bytes(weights), features=())
    cycles = count_vector_cycles(GATE_PASSES, step_count * batch * gate_width, 4)
    return work._replace(vector=cycles, launches=step_count)


register(RNN(), GRU(), LSTM())
register_work_classes("recurrent", describe_recurrence, LSTM=1, GRU=1, RNN=1, LSTMGrad=1)
