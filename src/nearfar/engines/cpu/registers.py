"""Values in a kernel that is being written. Python's operators on them emit LLVM instructions.

A kernel's Python code runs once, at compile time. Its own `for` and `if` therefore unroll and
specialise, and those of `flow` become the loops and branches that run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

INDEX = ir.IntType(64)
FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}

# A register, or a Python number that stands for a constant of the other operand's type.
Operand: TypeAlias = Any

# Numba compiles under one lock, so one stack serves all threads.
_builders: list[Any] = []


def builder() -> Any:
    return _builders[-1]


@contextmanager
def emitting(emitter: Any) -> Iterator[None]:
    _builders.append(emitter)
    try:
        yield
    finally:
        _builders.pop()


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{_suffix(kind.element)}" if isinstance(kind, ir.VectorType) else str(kind.intrinsic_name)


def call(name: str, result: Any, *arguments: Any, overloads: Sequence[Any] = ()) -> Any:
    """Call a C function, or an LLVM intrinsic for the types in `overloads`, on LLVM values."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    full_name = ".".join([name, *map(_suffix, overloads)])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, full_name), arguments)


def subroutine(name: str, write: Callable[..., None], *arguments: Any) -> Any:
    """The function of such LLVM values that `write` emits: once for a name, however often it is asked for."""
    module = builder().module
    if name not in module.globals:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        with emitting(ir.IRBuilder(function.append_basic_block())):
            write(*function.args)
            builder().ret_void()
    return module.globals[name]


def _arithmetic(on_integers: str, on_floats: str = "", swapped: bool = False) -> Any:
    def emit(self: "Register", other: Operand) -> "Register":
        first, second = unify(other, self) if swapped else unify(self, other)
        if first.is_float:
            # Fusing a product into a sum is the one liberty taken with IEEE arithmetic.
            return Register(getattr(builder(), on_floats)(first.value, second.value, flags=["contract"]))
        return Register(getattr(builder(), on_integers)(first.value, second.value))

    return emit


def _comparison(symbol: str) -> Any:
    def emit(self: "Register", other: Operand) -> "Register":
        first, second = unify(self, other)
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Register((on_floats if first.is_float else builder().icmp_signed)(symbol, first.value, second.value))

    return emit


class Register:
    """A scalar or a SIMD vector of integers, floats or truth values. A scalar spreads over a vector."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.lanes: int | None = value.type.count if isinstance(value.type, ir.VectorType) else None
        self.element = value.type.element if self.lanes else value.type
        self.is_float = not isinstance(self.element, ir.IntType)
        # Set on a product of floats, which a sum then fuses. LLVM would not for a product used twice.
        self.factors: tuple[Register, Operand] | None = None

    def __add__(self, other: Operand) -> Any:
        for product, addend in ((other, self), (self, other)):
            if isinstance(product, Register) and product.factors:
                return product.factors[0].apply("fmuladd", product.factors[1], addend)
        return _arithmetic("add", "fadd")(self, other)

    def __mul__(self, other: Operand) -> "Register":
        product: Register = _arithmetic("mul", "fmul")(self, other)
        product.factors = (self, other) if self.is_float else None
        return product

    __radd__, __rmul__ = __add__, __mul__
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # of values that are not negative
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Any:
        if self.factors:
            return -self.factors[0] * self.factors[1]
        return Register(builder().fneg(self.value) if self.is_float else builder().neg(self.value))

    def __invert__(self) -> "Register":
        return Register(builder().not_(self.value))

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs: use `flow.when`")

    def rounded_product(self, other: Operand) -> "Register":
        """A product that no sum fuses, for a value that must have the same bits wherever it is used."""
        return Register(builder().fmul(*(operand.value for operand in unify(self, other))))

    def like(self, number: float) -> "Register":
        return constant(number, self.element, self.lanes)

    def cast(self, instruction: str, element: Any) -> "Register":
        """Convert each lane with an LLVM instruction such as `sitofp`."""
        return Register(getattr(builder(), instruction)(self.value, shaped(element, self.lanes)))

    def to(self, float_type: str) -> "Register":
        return self.cast("fpext" if float_type == "float64" else "fptrunc", FLOATS[float_type])

    def bits(self) -> "Register":
        return self.cast("bitcast", ir.IntType(32 if self.element == FLOATS["float32"] else 64))

    def apply(self, intrinsic: str, *others: Operand) -> "Register":
        """An LLVM intrinsic whose operands and result have one type."""
        values = [operand.value for operand in unify(self, *others)]
        return Register(call(f"llvm.{intrinsic}", values[0].type, *values, overloads=[values[0].type]))

    def apply_counting(self, intrinsic: str) -> "Register":
        """`ctlz` or `cttz`: the leading or trailing zeros of an integer that is not 0."""
        kind = self.value.type
        return Register(call(f"llvm.{intrinsic}", kind, self.value, ir.IntType(1)(1), overloads=[kind]))

    def spread(self, lanes: int | None) -> "Register":
        if self.lanes or not lanes:
            return self
        empty = ir.Constant(shaped(self.element, lanes), ir.Undefined)
        first = Register(builder().insert_element(empty, self.value, INDEX(0)))
        return shuffle(first, first, [0] * lanes)

    def first(self) -> "Register":
        return Register(builder().extract_element(self.value, INDEX(0)))

    def lane_bits(self) -> "Register":
        """A vector of truth values as an integer, the first lane lowest."""
        return Register(builder().bitcast(self.value, ir.IntType(self.lanes))).cast("zext", INDEX)

    def any(self) -> "Register":
        found: Register = self.lane_bits() != 0
        return found


def shaped(element: Any, lanes: int | None) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def constant(number: float, element: Any = INDEX, lanes: int | None = None) -> Register:
    item = int(number) if isinstance(element, ir.IntType) else float(number)
    return Register(ir.Constant(shaped(element, lanes), [item] * lanes if lanes else item))


def unify(*operands: Operand) -> list[Register]:
    """The operands as registers of one type; as indices if all are Python numbers."""
    registers = [operand for operand in operands if isinstance(operand, Register)]
    element = registers[0].element if registers else INDEX
    lanes = next((register.lanes for register in registers if register.lanes), None)
    return [one.spread(lanes) if isinstance(one, Register) else constant(one, element, lanes) for one in operands]


def where(condition: Register, chosen: Operand, otherwise: Operand) -> Register:
    first, second = (branch.spread(condition.lanes) for branch in unify(chosen, otherwise))
    choice = builder().select(condition.value, first.value, second.value)
    choice.set_metadata("unpredictable", builder().module.add_metadata([]))  # or LLVM makes it a branch in loops
    return Register(choice)


def least(first: Operand, second: Operand) -> Register:
    """The smaller of two integers."""
    return unify(first, second)[0].apply("smin", second)


def most(first: Operand, second: Operand) -> Register:
    """The larger of two integers."""
    return unify(first, second)[0].apply("smax", second)


def shuffle(first: Register, second: Register, picks: Sequence[int]) -> Register:
    """Lanes picked from the two vectors laid end to end."""
    mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), list(picks))
    return Register(builder().shuffle_vector(first.value, second.value, mask))


def joined(parts: Sequence[Register]) -> Register:
    """Vectors laid end to end. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return shuffle(first, second, range(2 * (first.lanes or 1)))


def word(index: Register) -> Register:
    """An index in 32 bits, to compare with `lane_numbers`."""
    return index.cast("trunc", ir.IntType(32))


def lane_numbers(lanes: int) -> Register:
    return Register(ir.Constant(ir.VectorType(ir.IntType(32), lanes), list(range(lanes))))


def first_lanes(count: Operand, lanes: int) -> Register:
    """True in the lanes below `count`."""
    mask: Register = lane_numbers(lanes) < word(least(count, lanes))
    return mask
