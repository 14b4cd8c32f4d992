"""A vector of float32 for Numba, whose own vectoriser knows no bfloat16 and no exponential.

These functions exist only inside a kernel. They emit LLVM's portable instructions, so they suit
any CPU. A vector takes `+ - * /`, `< >= ==` and `& |`, and a number beside it fills every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8

Vector = Any  # in a kernel's annotations
_I32 = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)


class _VectorType(types.Type):
    pass


class _FlagsType(types.Type):
    """The result of a comparison."""


_vector, _flags = _VectorType("vllm_dllm.vector"), _FlagsType("vllm_dllm.flags")
register_model(_VectorType)(lambda known, own: models.PrimitiveModel(known, own, _FLOATS))
register_model(_FlagsType)(
    lambda known, own: models.PrimitiveModel(known, own, ir.VectorType(ir.IntType(1), LANES))
)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, _INTS(lanes))


def _filled(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
    return _shuffle(builder, one, one, [0] * LANES)


def _on_vectors(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's code generator for `emit(builder, *operands)`. Numbers become vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            _filled(builder, context.cast(builder, value, kind, types.float32))
            if isinstance(kind, types.Number)
            else value
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    return generate


def _define(symbol: Any, takes: Any, gives: Any, emit: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda a, b: gives if takes in (a, b) else None)
    for kinds in ((takes, takes), (takes, types.Number), (types.Number, takes)):
        lower_builtin(symbol, *kinds)(_on_vectors(emit))


def _arithmetic(name: str) -> Callable[..., Any]:
    # The flag lets a product and a sum become one instruction.
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


_define(operator.add, _vector, _vector, _arithmetic("fadd"))
_define(operator.iadd, _vector, _vector, _arithmetic("fadd"))
_define(operator.sub, _vector, _vector, _arithmetic("fsub"))
_define(operator.mul, _vector, _vector, _arithmetic("fmul"))
_define(operator.truediv, _vector, _vector, _arithmetic("fdiv"))
_define(operator.lt, _vector, _flags, _comparison("<"))
_define(operator.ge, _vector, _flags, _comparison(">="))
_define(operator.eq, _vector, _flags, _comparison("=="))
_define(operator.and_, _flags, _flags, ir.IRBuilder.and_)
_define(operator.or_, _flags, _flags, ir.IRBuilder.or_)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@intrinsic
def filled(_: Any, number: Any) -> Any:
    return _vector(number), _on_vectors(lambda _, vector: vector)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _vector(), lambda *_: _FLOATS([float(lane) for lane in range(LANES)])


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Any:
    return _vector(flags, a, b), _on_vectors(ir.IRBuilder.select)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """`b` if either is NaN."""
    return _vector(a, b), _on_vectors(_larger)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    """`b` if either is NaN."""
    return _vector(a, b), _on_vectors(_smaller)


def _folded(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, vector: Any) -> Any:
        for bit in range(LANES.bit_length() - 1):
            partners = [lane ^ (1 << bit) for lane in range(LANES)]
            vector = combine(builder, vector, _shuffle(builder, vector, vector, partners))
        return builder.extract_element(vector, _I32(0))

    return _on_vectors(emit)


@intrinsic
def sum_of(_: Any, vector: Any) -> Any:
    return types.float32(vector), _folded(ir.IRBuilder.fadd)


@intrinsic
def max_of(_: Any, vector: Any) -> Any:
    return types.float32(vector), _folded(_larger)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """Below 2 ** -100 it gives 0, since denormal numbers are slow. It never gives infinity."""
    add, subtract, multiply = map(_arithmetic, ("fadd", "fsub", "fmul"))
    # 2 ** fraction on [-1/2, 1/2], to within float32's rounding. These are Cephes's coefficients.
    series = [1.535336188e-4, 1.339887440e-3, 9.618437357e-3, 5.550332471e-2, 0.2402264791]
    series += [0.6931472028, 1.0]
    # Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    rounder = _FLOATS(1.5 * 2**23 + 127)

    def emit(builder: Any, x: Any) -> Any:
        power = _smaller(builder, _FLOATS(126.0), builder.fmul(x, _FLOATS(1.4426950409)))
        whole = builder.fadd(power, rounder)
        fraction = subtract(builder, power, builder.fsub(whole, rounder))
        result = _FLOATS(series[0])
        for coefficient in series[1:]:
            result = add(builder, multiply(builder, result, fraction), _FLOATS(coefficient))
        scale = builder.bitcast(builder.shl(builder.bitcast(whole, _INTS), _INTS(23)), _FLOATS)
        vanishes = builder.fcmp_ordered("<", power, _FLOATS(-100.0))
        return builder.select(vanishes, _FLOATS(0.0), builder.fmul(result, scale))

    return _vector(x), _on_vectors(emit)


def _masked(builder: Any, name: str, stored: Any, returns: Any, arguments: list[Any]) -> Any:
    suffix = f"v{LANES}{'f32' if stored == _FLOATS else 'i16'}.p0"
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.masked.{name}.{suffix}")
    return builder.call(function, arguments)


def _span(builder: Any, pointer: Any, start: Any, end: Any) -> tuple[Any, Any, Any, Any]:
    """A vector's type in memory, its address, whether all lanes are before `end`, and which."""
    stored, count = ir.VectorType(pointer.type.pointee, LANES), builder.sub(end, start)
    address = builder.bitcast(builder.gep(pointer, [start]), stored.as_pointer())
    counts = _filled(builder, builder.trunc(count, _I32))
    inside = builder.icmp_signed("<", _INTS(list(range(LANES))), counts)
    return stored, address, builder.icmp_signed(">=", count, count.type(LANES)), inside


@intrinsic
def load(_: Any, pointer: Any, start: Any, end: Any) -> Any:
    """From float32, or from bfloat16 as uint16. Lanes from `end` on are not read, and are 0."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        stored, address, is_whole, inside = _span(builder, *values)
        result = cgutils.alloca_once(builder, stored)
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=1), result)
            with partial:
                arguments = [address, _I32(1), inside, stored(None)]
                builder.store(_masked(builder, "load", stored, stored, arguments), result)
        loaded = builder.load(result)
        if stored == _FLOATS:
            return loaded
        return builder.bitcast(builder.shl(builder.zext(loaded, _INTS), _INTS(16)), _FLOATS)

    return _vector(pointer, types.int64, types.int64), generate


@intrinsic
def store(_: Any, pointer: Any, start: Any, end: Any, vector: Any) -> Any:
    """The reverse of `load`. It rounds to the nearest bfloat16, and a tie to the even one."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        (stored, address, is_whole, inside), value = _span(builder, *values[:3]), values[3]
        if stored != _FLOATS:
            bits = builder.bitcast(value, _INTS)
            is_odd = builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1))
            rounded = builder.add(builder.add(bits, _INTS(0x7FFF)), is_odd)
            value = builder.trunc(builder.lshr(rounded, _INTS(16)), stored)
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(value, address, align=1)
            with partial:
                _masked(builder, "store", stored, ir.VoidType(), [value, address, _I32(1), inside])

    return types.void(pointer, types.int64, types.int64, vector), generate


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Any:
    """C's `pointer + offset`."""
    return pointer(pointer, types.int64), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@intrinsic(prefer_literal=True)
def vectors(_: Any, count: Any) -> Any:
    """Room on the stack. A few, of a constant count, stay in registers. Never call it in a loop."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if isinstance(count, types.IntegerLiteral):
            room = cgutils.alloca_once(builder, ir.ArrayType(_FLOATS, count.literal_value))
            return builder.bitcast(room, _FLOATS.as_pointer())
        return builder.alloca(_FLOATS, values[0])

    return types.CPointer(_vector)(count), generate


@intrinsic
def as_numbers(_: Any, room: Any) -> Any:
    """The same memory, one float32 at a time."""
    kind = ir.FloatType().as_pointer()
    return types.CPointer(types.float32)(room), lambda _, b, __, v: b.bitcast(v[0], kind)


@intrinsic
def transpose(_: Any, square: Any) -> Any:
    """The first LANES vectors, in place."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        addresses, half = [builder.gep(values[0], [_I32(row)]) for row in range(LANES)], LANES // 2
        rows = [builder.load(address) for address in addresses]
        zipped = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        for _ in range(LANES.bit_length() - 1):
            rows = [
                _shuffle(builder, rows[row], rows[row + half], [lane + first for lane in zipped])
                for row in range(half)
                for first in (0, half)
            ]
        for row, address in zip(rows, addresses, strict=True):
            builder.store(row, address)

    return types.void(square), generate
