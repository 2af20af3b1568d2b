"""Each native operation as LLVM instructions on one vector."""

from llvmlite import ir

from nonlin.formula.graph import Node
from nonlin.kernels.cpu.builder import F32, I1, I32, Builder, Value, filled, retyped
from nonlin.kernels.cpu.storage import ELEMENTS, narrow, widen

_INSTRUCTIONS = {
    "add": "fadd",
    "sub": "fsub",
    "div": "fdiv",
    "neg": "fneg",
    "where": "select",
    "and": "and_",
    "or": "or_",
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "iand": "and_",
    "ior": "or_",
    "ixor": "xor",
    "shl": "shl",
    "shr": "lshr",
    "sar": "ashr",
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "round": "roundeven", "fma": "fma"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_CASTS = {"bits": ("bitcast", I32), "from_bits": ("bitcast", F32), "to_real": ("sitofp", F32)}


def emit(builder: Builder, node: Node, args: list[Value], lanes: int, result: ir.Type) -> Value:
    """Emit `node`, given its arguments' values. `result` is the element type of the output."""
    op = node.op
    if op == "mul":  # Only a reduction's sum also has this flag, so only it can fuse with this.
        return builder.fmul(*args, flags=["contract"])
    if op in _INSTRUCTIONS:
        return getattr(builder, _INSTRUCTIONS[op])(*args)
    if op in _INTRINSICS:
        return builder.intrinsic(_INTRINSICS[op], *args)
    if op in _COMPARISONS:
        return builder.fcmp_ordered(_COMPARISONS[op], *args)
    if op in _CASTS:
        instruction, element = _CASTS[op]
        return getattr(builder, instruction)(args[0], retyped(args[0], element))
    match op:
        case "constant" | "integer":
            return filled(F32 if op == "constant" else I32, lanes, node.value)
        case "not":
            return builder.xor(args[0], filled(I1, lanes, 1))
        case "ilt":
            return builder.icmp_signed("<", *args)
        case "narrow":
            element = ELEMENTS[node.value] if node.value else result
            return widen(builder, narrow(builder, args[0], element))
        case "kept":
            return args[0]
    raise NotImplementedError(f"{op} has neither an expansion nor an instruction")


def from_library_where(builder: Builder, name: str, parts: list[list[Value]]) -> list[Value]:
    """For each (condition, u, usual): libm's function of u where condition holds, else usual.

    The condition is rare, so the calls are a scalar loop in a cold branch.
    """
    lanes = parts[0][1].type.count
    anywhere = parts[0][0]
    for condition, _, _ in parts[1:]:
        anywhere = builder.or_(anywhere, condition)
    mask = builder.bitcast(anywhere, ir.IntType(lanes))
    is_anywhere = builder.icmp_unsigned("!=", mask, mask.type(0))
    with builder.only_if(is_anywhere, [usual for _, _, usual in parts], likely=False) as rare:
        memory = builder.stack(4 * lanes * len(parts))
        for index, (_, u, _) in enumerate(parts):
            builder.write(u, memory, index * lanes)
        with builder.loop(0, lanes * len(parts)) as each:
            exact = builder.invoke(f"llvm.{name}.f32", F32, builder.read(memory, each.index, F32))
            builder.write(exact, memory, each.index)
        rare.carried = [
            builder.select(condition, builder.read(memory, index * lanes, F32, lanes), usual)
            for index, (condition, _, usual) in enumerate(parts)
        ]
    return rare.carried
