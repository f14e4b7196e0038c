"""Matrix products for the training kernels, generated as LLVM IR for the host's vector width.

At the MLP's sizes, much of the time with BLAS goes to packing and to extra passes over the result.
Here a tile of the result stays in registers, and an epilogue applies the activation or its
derivative before the tile is stored. Each sum runs in index order, at any vector width.

The functions are numba intrinsics, callable only from a kernel. They check no bounds. Each takes
float32 matrices `left` (m, k) and `right` (k, n) of any strides, `out` (m, n) with contiguous rows,
and `panel`, a scratch vector of at least k × `MAX_PANEL_WIDTH` numbers.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

MAX_PANEL_WIDTH = 32

# (rows, vectors). Twelve accumulators and their operands fill the 16 registers of AVX2.
_FULL_TILE, _EDGE_TILE = (6, 2), (8, 1)
_FLOAT, _INT32, _INDEX = ir.FloatType(), ir.IntType(32), cgutils.intp_t

_Epilogue = Callable[[ir.Value, ir.Value, ir.Value, ir.Value], ir.Value]
"""epilogue(sums, row, column, mask) returns the vector to store at `out[row, column:]`."""


def _get_lane_count(context: Any) -> int:
    """Return the float32 count of a vector. LLVM splits it where the registers are narrower."""
    _, _, cpu_features = context.codegen().magic_tuple()
    return 16 if "+avx512f" in cpu_features else 8


class _Matrix:
    """The IR values of a two-dimensional array's shape, strides and data."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._data = builder, array.data
        self.row_count, self.column_count = cgutils.unpack_tuple(builder, array.shape)
        self.row_stride, self.column_stride = cgutils.unpack_tuple(builder, array.strides)

    def get_pointer(self, row: ir.Value, column: ir.Value) -> ir.Value:
        builder = self._builder
        offset = builder.add(
            builder.mul(row, self.row_stride), builder.mul(column, self.column_stride)
        )
        address = builder.gep(builder.bitcast(self._data, cgutils.voidptr_t), [offset])
        return builder.bitcast(address, _FLOAT.as_pointer())


class _ProductEmitter:
    """Emits `out = epilogue(left @ right)`, one panel of columns at a time."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        self._builder = builder
        self._left, self._right, self.out = (
            _Matrix(context, builder, signature.args[i], arguments[i]) for i in range(3)
        )
        self._lane_count = _get_lane_count(context)
        self.floats = ir.VectorType(_FLOAT, self._lane_count)
        self.integers = ir.VectorType(_INT32, self._lane_count)
        self.lane_indices = self.integers(list(range(self._lane_count)))
        panel = context.make_array(signature.args[3])(context, builder, arguments[3])
        self._panel = builder.bitcast(panel.data, self.floats.as_pointer())

    def emit(self, epilogue: _Epilogue) -> None:
        """Emit full tiles, then masked edge tiles for the remaining columns."""
        builder, column_count = self._builder, self.out.column_count
        full_width, edge_width = (
            _INDEX(vector_count * self._lane_count) for _, vector_count in (_FULL_TILE, _EDGE_TILE)
        )
        edge = builder.sub(column_count, builder.urem(column_count, full_width))
        with cgutils.for_range_slice(builder, _INDEX(0), edge, full_width) as (column, _):
            mask = ir.VectorType(ir.IntType(1), self._lane_count)(1)
            self._emit_panel(_FULL_TILE, column, mask, epilogue)
        with cgutils.for_range_slice(builder, edge, column_count, edge_width) as (column, _):
            remaining = self.broadcast(builder.trunc(builder.sub(column_count, column), _INT32))
            mask = builder.icmp_signed("<", self.lane_indices, remaining)
            self._emit_panel(_EDGE_TILE, column, mask, epilogue)

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        undefined = ir.VectorType(scalar.type, self._lane_count)(ir.Undefined)
        vector = self._builder.insert_element(undefined, scalar, _INT32(0))
        return self._builder.shuffle_vector(vector, undefined, self.integers(0))

    def load(self, matrix: _Matrix, row: ir.Value, column: ir.Value, mask: ir.Value) -> ir.Value:
        """Load consecutive numbers of a row. Lanes outside `mask` are zero."""
        pointer = self._builder.bitcast(matrix.get_pointer(row, column), self.floats.as_pointer())
        return self._call("masked.load", self.floats, pointer, _INT32(4), mask, self.floats(0.0))

    def _store(self, vector: ir.Value, row: ir.Value, column: ir.Value, mask: ir.Value) -> None:
        pointer = self._builder.bitcast(self.out.get_pointer(row, column), self.floats.as_pointer())
        self._call("masked.store", ir.VoidType(), vector, pointer, _INT32(4), mask)

    def _call(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        suffix = f"v{self._lane_count}f32" + (".p0" if name.startswith("masked") else "")
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(
            self._builder.module, signature, f"llvm.{name}.{suffix}"
        )
        return self._builder.call(function, arguments)

    def _clamp_index(self, start: ir.Value, offset: int, count: ir.Value) -> ir.Value:
        """Return min(start + offset, count − 1), so that a partial tile reads valid memory."""
        builder = self._builder
        index, last = builder.add(start, _INDEX(offset)), builder.sub(count, _INDEX(1))
        return builder.select(builder.icmp_signed("<", index, last), index, last)

    def _get_panel_pointer(self, row: ir.Value, vector_index: int, vector_count: int) -> ir.Value:
        index = self._builder.add(
            self._builder.mul(row, _INDEX(vector_count)), _INDEX(vector_index)
        )
        return self._builder.gep(self._panel, [index])

    def _emit_packing(self, columns: list[ir.Value], mask: ir.Value) -> None:
        """Copy the vectors of `right` that start at `columns` into the contiguous panel."""
        builder, right = self._builder, self._right
        is_contiguous = builder.icmp_signed("==", right.column_stride, _INDEX(4))
        with builder.if_else(is_contiguous) as (contiguous, strided):
            with contiguous, cgutils.for_range(builder, right.row_count) as loop:
                for j, column in enumerate(columns):
                    pointer = self._get_panel_pointer(loop.index, j, len(columns))
                    builder.store(self.load(right, loop.index, column, mask), pointer, align=4)
            with strided:
                for j, column in enumerate(columns):
                    with cgutils.for_range(builder, right.row_count) as loop:
                        vector = self.floats(ir.Undefined)
                        for lane in range(self._lane_count):
                            index = self._clamp_index(column, lane, right.column_count)
                            value = builder.load(right.get_pointer(loop.index, index))
                            vector = builder.insert_element(vector, value, _INT32(lane))
                        pointer = self._get_panel_pointer(loop.index, j, len(columns))
                        builder.store(vector, pointer, align=4)

    def _emit_panel(
        self, tile: tuple[int, int], first_column: ir.Value, mask: ir.Value, epilogue: _Epilogue
    ) -> None:
        builder, row_count, (height, vector_count) = self._builder, self.out.row_count, tile
        columns = [
            builder.add(first_column, _INDEX(j * self._lane_count)) for j in range(vector_count)
        ]
        self._emit_packing(columns, mask)
        with cgutils.for_range_slice(builder, _INDEX(0), row_count, _INDEX(height)) as (start, _):
            rows = [self._clamp_index(start, i, row_count) for i in range(height)]
            for i, row_sums in enumerate(self._emit_sums(rows, vector_count)):
                row = builder.add(start, _INDEX(i))
                with builder.if_then(builder.icmp_signed("<", row, row_count), likely=True):
                    for column, sums in zip(columns, row_sums, strict=True):
                        result = epilogue(builder.load(sums), row, column, mask)
                        self._store(result, row, column, mask)

    def _emit_sums(self, rows: list[ir.Value], vector_count: int) -> list[list[ir.Value]]:
        """Multiply these rows of `left` by the panel, and return pointers to the accumulators."""
        builder = self._builder
        accumulators = [
            [cgutils.alloca_once_value(builder, self.floats(0.0)) for _ in range(vector_count)]
            for _ in rows
        ]
        with cgutils.for_range(builder, self._right.row_count) as loop:
            vectors = [
                builder.load(self._get_panel_pointer(loop.index, j, vector_count), align=4)
                for j in range(vector_count)
            ]
            for row, row_sums in zip(rows, accumulators, strict=True):
                factor = self.broadcast(builder.load(self._left.get_pointer(row, loop.index)))
                for vector, sums in zip(vectors, row_sums, strict=True):
                    total = self._call("fmuladd", self.floats, factor, vector, builder.load(sums))
                    builder.store(total, sums)
            body = builder.block
        _disable_unrolling(body.terminator)
        return accumulators


def _define_intrinsic(function: Callable[..., Any]) -> Callable[..., None]:
    """Apply numba's `intrinsic`. Callers omit the first parameter, which numba supplies."""
    return cast(Callable[..., None], intrinsic(function))


@_define_intrinsic
def multiply(typing_context: Any, left: Any, right: Any, out: Any, panel: Any) -> Any:
    """Set `out` to `left @ right`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        _ProductEmitter(context, builder, signature, arguments).emit(lambda sums, *_: sums)

    return types.void(left, right, out, panel), generate


@_define_intrinsic
def multiply_with_activation(
    typing_context: Any, left: Any, right: Any, out: Any, panel: Any, key: Any, dropout: Any
) -> Any:
    """Set `out` to `left @ right`, after ReLU and dropout at the rate `dropout`.

    The random draw for `out[i, j]` is a 32-bit hash of `key` + i·n + j.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        product = _ProductEmitter(context, builder, signature, arguments)
        key, dropout = arguments[4:]
        threshold = builder.fptoui(builder.fmul(dropout, dropout.type(2.0**32)), _INT32)
        scale = product.broadcast(_emit_inverse_keep_rate(builder, dropout))
        zeros = product.floats(0.0)

        def activate(sums: ir.Value, row: ir.Value, column: ir.Value, mask: ir.Value) -> ir.Value:
            index = builder.add(builder.mul(row, product.out.column_count), column)
            counter = product.broadcast(builder.trunc(builder.add(key, index), _INT32))
            bits = builder.add(counter, product.lane_indices)
            for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
                bits = builder.xor(bits, builder.lshr(bits, product.integers(shift)))
                bits = builder.mul(bits, product.integers(multiplier))
            is_zero = builder.or_(
                builder.fcmp_ordered("<", sums, zeros),
                builder.icmp_unsigned("<", bits, product.broadcast(threshold)),
            )
            return builder.select(is_zero, zeros, builder.fmul(sums, scale))

        product.emit(activate)

    return types.void(left, right, out, panel, types.int64, types.float64), generate


@_define_intrinsic
def multiply_with_derivative(
    typing_context: Any, left: Any, right: Any, out: Any, panel: Any, dropout: Any
) -> Any:
    """Replace the activations in `out` by `left @ right`, times the derivative of ReLU and dropout.

    The derivative is 1 / (1 − `dropout`) where the activation is positive, and 0 elsewhere.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        product = _ProductEmitter(context, builder, signature, arguments)
        scale = product.broadcast(_emit_inverse_keep_rate(builder, arguments[4]))
        zeros = product.floats(0.0)

        def apply_derivative(
            sums: ir.Value, row: ir.Value, column: ir.Value, mask: ir.Value
        ) -> ir.Value:
            activations = product.load(product.out, row, column, mask)
            is_positive = builder.fcmp_ordered(">", activations, zeros)
            return builder.select(is_positive, builder.fmul(sums, scale), zeros)

        product.emit(apply_derivative)

    return types.void(left, right, out, panel, types.float64), generate


def _emit_inverse_keep_rate(builder: ir.IRBuilder, dropout: ir.Value) -> ir.Value:
    one = dropout.type(1.0)
    return builder.fptrunc(builder.fdiv(one, builder.fsub(one, dropout)), _FLOAT)


def _disable_unrolling(back_edge: ir.Instruction) -> None:
    """Keep a loop rolled. An unrolled tile has more addresses than there are registers."""
    module = back_edge.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    # LLVM requires a loop's metadata to start with a reference to itself.
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, option)
    back_edge.set_metadata("llvm.loop", loop)
