"""Builds LLVM functions with Python's operators and `with` blocks. An address is an int64 value."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from .records import LANES

INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT, HALF = ir.FloatType(), ir.HalfType()


def make_vector_type(element: Any, lane_count: int = LANES) -> Any:
    return ir.VectorType(element, lane_count)


FLOATS, INTS = make_vector_type(FLOAT), make_vector_type(INT32)


def _make_operator(integer_name: str, float_name: str = "", *leading: str) -> Callable[[Value, Any], Value]:
    def apply_operator(left: Value, right: Any) -> Value:
        is_float = getattr(left.type, "element", left.type) == FLOAT
        method = getattr(left.emitter.builder, float_name if is_float else integer_name)
        return Value(left.emitter, method(*leading, left.raw, left.emitter.to_raw(right, left.type)))

    return apply_operator


class Value:
    def __init__(self, emitter: Emitter, raw: Any) -> None:
        self.emitter, self.raw, self.type = emitter, raw, raw.type

    __add__ = __radd__ = _make_operator("add", "fadd")
    __mul__ = __rmul__ = _make_operator("mul", "fmul")
    __sub__, __truediv__ = _make_operator("sub", "fsub"), _make_operator("", "fdiv")
    __floordiv__, __mod__ = _make_operator("udiv"), _make_operator("urem")
    __and__, __or__, __xor__ = _make_operator("and_"), _make_operator("or_"), _make_operator("xor")
    __lshift__, __rshift__ = _make_operator("shl"), _make_operator("ashr")
    __lt__ = _make_operator("icmp_signed", "fcmp_ordered", "<")
    __le__ = _make_operator("icmp_signed", "fcmp_ordered", "<=")
    __gt__ = _make_operator("icmp_signed", "fcmp_ordered", ">")
    __ge__ = _make_operator("icmp_signed", "fcmp_ordered", ">=")
    equals = _make_operator("icmp_signed", "fcmp_ordered", "==")
    differs_from = _make_operator("icmp_signed", "fcmp_unordered", "!=")

    def convert(self, instruction: str, target_type: Any) -> Value:
        return Value(self.emitter, getattr(self.emitter.builder, instruction)(self.raw, target_type))

    def select_lanes(self, lanes: list[int]) -> Value:
        mask = ir.Constant(make_vector_type(INT32, len(lanes)), lanes)
        return Value(self.emitter, self.emitter.builder.shuffle_vector(self.raw, self.raw, mask))

    def get_lane(self, lane: Any) -> Value:
        index = self.emitter.to_raw(lane, INT64)
        return Value(self.emitter, self.emitter.builder.extract_element(self.raw, index))

    def replace_lane(self, lane: int, value: Value) -> Value:
        return Value(self.emitter, self.emitter.builder.insert_element(self.raw, value.raw, INT32(lane)))

    def broadcast(self) -> Value:
        vector = self.emitter.make_constant(0, make_vector_type(self.type))
        return vector.replace_lane(0, self).select_lanes([0] * LANES)


class Variable:
    def __init__(self, initial: Value) -> None:
        self._emitter, builder = initial.emitter, initial.emitter.builder
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._emitter, self._emitter.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._emitter.builder.store(value.raw, self._slot)


class Emitter:
    """Emits one function whose parameters and result are int64."""

    def __init__(self, module: ir.Module, name: str, parameter_count: int) -> None:
        function = ir.Function(module, ir.FunctionType(INT64, [INT64] * parameter_count), name)
        self.builder: Any = ir.IRBuilder(function.append_basic_block())
        self.builder.branch(body := function.append_basic_block())
        self.builder.position_at_end(body)
        self.module, self.parameters = module, [Value(self, argument) for argument in function.args]

    def to_raw(self, value: Any, value_type: Any) -> Any:
        if isinstance(value, Value):
            return value.raw
        is_splat = isinstance(value_type, ir.VectorType) and not isinstance(value, list)
        return ir.Constant(value_type, [value] * value_type.count if is_splat else value)

    def make_constant(self, value: Any, value_type: Any = INT64) -> Value:
        return Value(self, self.to_raw(value, value_type))

    def _to_pointer(self, address: Value, value_type: Any) -> Any:
        return self.builder.inttoptr(address.raw, value_type.as_pointer())

    def load(self, address: Value, value_type: Any = INT64) -> Value:
        return Value(self, self.builder.load(self._to_pointer(address, value_type), align=1))

    def load_element(self, array: Value, index: Value, value_type: Any) -> Value:
        """Load a float, or a vector of floats, that starts at `index` of a float array."""
        pointer = self.builder.gep(self._to_pointer(array, FLOAT), [index.raw])
        return Value(self, self.builder.load(self.builder.bitcast(pointer, value_type.as_pointer()), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self._to_pointer(address, value.type), align=1)

    def load_atomic(self, address: Value) -> Value:
        return Value(self, self.builder.load_atomic(self._to_pointer(address, INT64), "acquire", 8))

    def update_atomic(self, operation: str, address: Value, operand: Any) -> Value:
        """Return the previous value."""
        pointer = self._to_pointer(address, INT64)
        return Value(
            self, self.builder.atomic_rmw(operation, pointer, self.to_raw(operand, INT64), "acq_rel")
        )

    def load_offset(self, table: Value, index: Any) -> Value:
        return self.load(table + index * 4, INT32).convert("sext", INT64)

    def load_record(self, record_type: Any, address: Value) -> Any:
        return record_type(*(self.load(address + 8 * index) for index in range(len(record_type._fields))))

    def select(self, condition: Value, if_true: Value, if_false: Any) -> Value:
        return Value(
            self, self.builder.select(condition.raw, if_true.raw, self.to_raw(if_false, if_true.type))
        )

    def select_minimum(self, first: Value, second: Any) -> Value:
        return self.select(first < second, first, second)

    def call(self, name: str, result_type: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(function, [argument.raw for argument in arguments]))

    def call_intrinsic(self, name: str, *arguments: Any) -> Value:
        """Call an intrinsic on vectors of floats."""
        vectors = (self.make_constant(argument, FLOATS) for argument in arguments)
        return self.call(f"llvm.{name}.v{LANES}f32", FLOATS, *vectors)

    def emit_return(self, value: Any = 0) -> None:
        self.builder.ret(self.to_raw(value, INT64))

    def emit_if(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)

    @contextmanager
    def emit_while(self, evaluate_condition: Callable[[], Value]) -> Iterator[None]:
        body, end = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(evaluate_condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(evaluate_condition().raw, body, end)
        self.builder.position_at_end(end)

    @contextmanager
    def emit_loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        index = Variable(self.make_constant(start))
        with self.emit_while(lambda: index.value < stop):
            yield index.value
            index.value += step

    def emit_switch[Case](self, selector: Value, cases: dict[Case, int]) -> Iterator[Case]:
        """Yield each key of `cases` while the code for its value of `selector` is being emitted."""
        switch = self.builder.switch(selector.raw, end := self.builder.append_basic_block())
        for case, value in cases.items():
            switch.add_case(INT64(int(value)), block := self.builder.append_basic_block())
            self.builder.position_at_end(block)
            yield case
            self.builder.branch(end)
        self.builder.position_at_end(end)
