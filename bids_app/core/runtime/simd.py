"""Explicit SIMD vectors of `LANE_COUNT` 32-bit values, for numba kernels.

LLVM vectorises simple loops, but not a loop that gathers from an image at computed indices. Such a loop processes
`LANE_COUNT` points per iteration with these intrinsics. Operators are written as for scalars, and each lane rounds
as a scalar would. `where`, `to_int`, `to_float` and `gather_pair` also accept scalars, so one function can serve both.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 8
# Pairs that are loaded in this order can be deinterleaved without a shuffle between the halves of a register.
_GATHER_ORDER = (0, 1, 4, 5, 2, 3, 6, 7)
_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_BOOL = ir.IntType(1)
_LANE_INDICES = ir.VectorType(_INT, LANE_COUNT)(list(range(LANE_COUNT)))
_LLVM_ELEMENT_TYPES = {types.float32: _FLOAT, types.int32: _INT, types.boolean: _BOOL}


class _SimdType(types.Type):
    """The numba type of a vector of `LANE_COUNT` values of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"lanes({dtype})")


_FLOAT_VECTOR, _INT_VECTOR, _BOOL_VECTOR = map(_SimdType, _LLVM_ELEMENT_TYPES)
register_model(_SimdType)(
    lambda manager, simd_type: models.PrimitiveModel(
        manager, simd_type, _make_vector_type(_LLVM_ELEMENT_TYPES[simd_type.dtype])
    )
)


def _make_vector_type(element_type: Any) -> Any:
    return ir.VectorType(element_type, LANE_COUNT)


def _shuffle_lanes(builder: Any, vector: Any, lane_indices: Any) -> Any:
    return builder.shuffle_vector(vector, vector, _make_vector_type(_INT)(list(lane_indices)))


def _broadcast_scalar(builder: Any, scalar: Any) -> Any:
    return _shuffle_lanes(
        builder, builder.insert_element(_make_vector_type(scalar.type)(None), scalar, _INT(0)), [0] * LANE_COUNT
    )


def _cast_or_broadcast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    """Cast `value` to `target_type`. A scalar that is cast to a vector type is broadcast to every lane."""
    if isinstance(target_type, _SimdType) and source_type != target_type:
        return _broadcast_scalar(builder, context.cast(builder, value, source_type, target_type.dtype))
    return context.cast(builder, value, source_type, target_type)


def _call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _define_operator(
    operation: Callable, float_instruction: str, integer_instruction: str, *comparison_symbol: str
) -> None:
    """Overload `operation` for vectors with the named `IRBuilder` methods. Only a comparison has a symbol."""

    @type_callable(operation)
    def make_typer(_context: Any) -> Callable:
        def infer_result_type(left: Any, right: Any) -> Any:
            vector_types = {operand_type for operand_type in (left, right) if isinstance(operand_type, _SimdType)}
            if len(vector_types) != 1:
                return None
            return _BOOL_VECTOR if comparison_symbol else vector_types.pop()

        return infer_result_type

    @lower_builtin(operation, _SimdType, _SimdType)
    @lower_builtin(operation, _SimdType, types.Number)
    @lower_builtin(operation, types.Number, _SimdType)
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target_type = next(operand_type for operand_type in signature.args if isinstance(operand_type, _SimdType))
        operands = (
            _cast_or_broadcast(context, builder, *operand, target_type)
            for operand in zip(arguments, signature.args, strict=True)
        )
        return getattr(builder, float_instruction if target_type == _FLOAT_VECTOR else integer_instruction)(
            *comparison_symbol, *operands
        )


for _operation, _instructions in {
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.and_: ("", "and_"),
    operator.lt: ("fcmp_ordered", "icmp_signed", "<"),
    operator.le: ("fcmp_ordered", "icmp_signed", "<="),
    operator.gt: ("fcmp_ordered", "icmp_signed", ">"),
    operator.ge: ("fcmp_ordered", "icmp_signed", ">="),
}.items():
    _define_operator(_operation, *_instructions)


@intrinsic
def where(_typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select as `np.where` does. The result has the type of `if_true`, which must be a vector if `condition` is."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.select(
            arguments[0], arguments[1], _cast_or_broadcast(context, builder, arguments[2], if_false, if_true)
        )

    return if_true(condition, if_true, if_false), generate_code


def _make_unary_intrinsic(instruction: Callable, argument_type: Any, return_type: Any) -> Any:
    """Return the signature and code generator of an intrinsic that emits `instruction(builder, value, llvm_type)`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return instruction(builder, *arguments, context.get_value_type(return_type))

    return return_type(argument_type), generate_code


@intrinsic
def to_int(_typing_context: Any, value: Any) -> Any:
    """Truncate a float vector or scalar to int32."""
    return _make_unary_intrinsic(ir.IRBuilder.fptosi, value, _INT_VECTOR if value == _FLOAT_VECTOR else types.int32)


@intrinsic
def to_float(_typing_context: Any, value: Any) -> Any:
    """Convert an integer vector or scalar to float32."""
    return _make_unary_intrinsic(ir.IRBuilder.sitofp, value, _FLOAT_VECTOR if value == _INT_VECTOR else types.float32)


@intrinsic
def sqrt(_typing_context: Any, _vector_value: Any) -> Any:
    return _make_unary_intrinsic(
        lambda builder, value, llvm_type: _call_llvm_intrinsic(builder, "llvm.sqrt", llvm_type, value),
        _FLOAT_VECTOR,
        _FLOAT_VECTOR,
    )


@intrinsic
def is_any_lane_set(_typing_context: Any, _mask: Any) -> Any:
    name = "llvm.vector.reduce.or"
    return _make_unary_intrinsic(
        lambda builder, value, llvm_type: _call_llvm_intrinsic(builder, name, llvm_type, value),
        _BOOL_VECTOR,
        types.boolean,
    )


@intrinsic
def get_lane_indices(_typing_context: Any) -> Any:
    """Return the vector 0, 1, ..., `LANE_COUNT` - 1."""
    return _INT_VECTOR(), lambda *_: _LANE_INDICES


def _locate_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, Any]:
    """Return the address of `array[index]`, whether all lanes lie within its row, and a mask of those that do."""
    array_type, index_type = signature.args[:2]
    array, index = arguments[:2]
    array = context.make_array(array_type)(context, builder, array)
    indices = cgutils.unpack_tuple(builder, index)
    indices = [context.cast(builder, *typed_index, types.intp) for typed_index in zip(indices, index_type, strict=True)]
    address = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    remaining_count = builder.trunc(builder.sub(cgutils.unpack_tuple(builder, array.shape)[-1], indices[-1]), _INT)
    lane_mask = builder.icmp_signed(">", _broadcast_scalar(builder, remaining_count), _LANE_INDICES)
    return (
        builder.bitcast(address, _make_vector_type(_FLOAT).as_pointer()),
        builder.icmp_signed(">=", remaining_count, _INT(LANE_COUNT)),
        lane_mask,
    )


def _is_contiguous_float32(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load_lanes(_typing_context: Any, array: Any, index: Any) -> Any:
    """Load `array[index]` and the next elements along the last axis. Lanes past the end of the row are zero."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, is_full_vector, lane_mask = _locate_lanes(context, builder, signature, arguments)
        zeros = _make_vector_type(_FLOAT)(None)
        result_slot = cgutils.alloca_once(builder, zeros.type)
        with builder.if_else(is_full_vector, likely=True) as (full_branch, masked_branch):
            with full_branch:
                builder.store(builder.load(address, align=4), result_slot)
            with masked_branch:
                builder.store(
                    _call_llvm_intrinsic(builder, "llvm.masked.load", zeros.type, address, lane_mask, zeros),
                    result_slot,
                )
        return builder.load(result_slot)

    return (_FLOAT_VECTOR(array, index), generate_code) if _is_contiguous_float32(array) else None


@intrinsic
def store_lanes(_typing_context: Any, array: Any, index: Any, _vector_value: Any) -> Any:
    """Store a vector at `array[index]` along the last axis. Lanes past the end of the row are not written."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, is_full_vector, lane_mask = _locate_lanes(context, builder, signature, arguments)
        with builder.if_else(is_full_vector, likely=True) as (full_branch, masked_branch):
            with full_branch:
                builder.store(arguments[2], address, align=4)
            with masked_branch:
                _call_llvm_intrinsic(builder, "llvm.masked.store", ir.VoidType(), arguments[2], address, lane_mask)

    return (types.void(array, index, _FLOAT_VECTOR), generate_code) if _is_contiguous_float32(array) else None


def _gather_lane_pairs(builder: Any, base_address: Any, flat_indices: Any) -> list[Any]:
    """Load each lane's two floats as one double, and deinterleave them into a vector of firsts and one of seconds."""
    # Empty inline assembly hides the address from LLVM, or a loop over channels spills every lane's address to memory.
    base_address = builder.asm(
        ir.FunctionType(base_address.type, [base_address.type]), "", "=r,0", [base_address], side_effect=False
    )
    pairs = _make_vector_type(ir.DoubleType())(None)
    for slot, lane in enumerate(_GATHER_ORDER):
        address = builder.gep(base_address, [builder.extract_element(flat_indices, _INT(lane))])
        pair = builder.load(builder.bitcast(address, ir.DoubleType().as_pointer()), align=4)
        pairs = builder.insert_element(pairs, pair, _INT(slot))
    interleaved = builder.bitcast(pairs, ir.VectorType(_FLOAT, 2 * LANE_COUNT))
    return [
        _shuffle_lanes(builder, interleaved, [2 * _GATHER_ORDER.index(lane) + side for lane in range(LANE_COUNT)])
        for side in (0, 1)
    ]


@intrinsic
def gather_pair(_typing_context: Any, array: Any, flat_index: Any, _offset: Any) -> Any:
    """Return the element at `flat_index + offset` of the flattened `array`, and the next. Bounds are not checked."""
    return_type = types.UniTuple(_FLOAT_VECTOR if flat_index == _INT_VECTOR else types.float32, 2)

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        base_address = builder.gep(context.make_array(array)(context, builder, arguments[0]).data, [arguments[2]])
        if flat_index == _INT_VECTOR:
            return cgutils.pack_array(builder, _gather_lane_pairs(builder, base_address, arguments[1]))
        address = builder.gep(base_address, [arguments[1]])
        return cgutils.pack_array(builder, [builder.load(address), builder.load(builder.gep(address, [_INT(1)]))])

    return (return_type(array, flat_index, types.intp), generate_code) if _is_contiguous_float32(array) else None
