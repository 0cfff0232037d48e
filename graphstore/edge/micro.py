"""What TensorFlow Lite Micro's `AllocateTensors` does to its arena.

Buffers with a lifetime are planned from the start of the arena, its head. What lasts is taken from its end, the tail.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphstore.analysis.arena import Buffer, aligned, arena_bytes, first_fit, offsets_of
from graphstore.analysis.program import Operator, Program, ProgramTensor, Subgraph
from graphstore.edge.micro_kernels import (
    ETHOS_U,
    EVAL_TENSOR_BYTES,
    POINTER_BYTES,
    Call,
    Kernel,
    UnknownArenaError,
    described_operands,
    kernel_for,
)
from graphstore.limits import MAX_MICRO_STEPS, MAX_NESTING

ALIGNMENT = 16
_NEVER = -1
_COPIES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_CALLS = {
    "CALL_ONCE": ("init_subgraph_index",),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
}
# The interpreter's own structures, in bytes.
_ALLOCATORS = (104, 72, 272)
_BUILTIN_ALLOCATOR, _SUBGRAPH, _NODE, _TENSOR, _QUANTIZATION, _VARIABLES, _VARIABLE = 16, 24, 64, 64, 24, 16, 40
# Those that it needs only while it loads.
_SCRATCH_REQUEST, _SPARE_REQUESTS, _ALLOCATION_INFO, _PLANNER_ENTRY = 16, 12, 32, 40


@dataclass(slots=True)
class Allocation:
    """A buffer in the head. `first` and `last` count scopes: one for each operator, and one on entering a subgraph."""

    # None for a kernel's scratch.
    tensor: ProgramTensor | None
    bytes: int
    first: int = _NEVER
    last: int = _NEVER
    offset: int | None = None

    def write(self, scope: int) -> None:
        if self.first == _NEVER:
            self.first = scope


class Scope(NamedTuple):
    operator: str
    # Its place in a run. A subgraph that runs only once lies within one step.
    step: int


class MicroArena(NamedTuple):
    allocations: list[Allocation]
    scopes: list[Scope]
    head_bytes: int
    # The least in which the model loads.
    arena_bytes: int
    # Variables and recurrent state, which are part of the tail.
    state_bytes: int
    # The head with the best placement that we find, and with no copy for a reshape.
    better_head_bytes: int


def allocate(program: Program, alignment: int = ALIGNMENT) -> MicroArena:
    calls = [[_call(subgraph, operator) for operator in subgraph.operators] for subgraph in program]
    kernels = [(call, kernel_for(call)) for subgraph in calls for call in subgraph]
    for tensor in (tensor for subgraph in program for tensor in subgraph.tensors):
        if tensor.dtype in (None, "string") or min(tensor.shape, default=0) < 0:
            raise UnknownArenaError("TFLite Micro takes no strings, lists or tensors of open size")
    head = _Head(program, calls)
    allocations = head.allocations()
    head_bytes = _place(allocations, alignment)
    tail = _Tail(program, kernels)
    loading_bytes = tail.load(len(allocations))
    least = aligned(max(head_bytes + tail.bytes, loading_bytes), ALIGNMENT)
    better = min(head_bytes, head.best_bytes(alignment))
    return MicroArena(allocations, head.scopes, head_bytes, least, tail.state_bytes, better)


def _call(subgraph: Subgraph, operator: Operator) -> Call:
    inputs, outputs = ([subgraph.tensors[n] if n >= 0 else None for n in side] for side in operator[1:3])
    return Call(operator.name, inputs, outputs, operator.options)


def _buffers(allocations: list[Allocation], alignment: int) -> list[Buffer]:
    return [Buffer(each.first, each.last, aligned(each.bytes, alignment)) for each in allocations]


def _place(allocations: list[Allocation], alignment: int) -> int:
    """As its `GreedyMemoryPlanner`: offline offsets, then the largest first and, among equals, the last listed."""
    if len(allocations) > MAX_MICRO_STEPS:
        raise UnknownArenaError(f"it has more than {MAX_MICRO_STEPS:,} buffers, the limit for a TFLite Micro plan")
    buffers = _buffers(allocations, alignment)
    fixed = {index: each.offset for index, each in enumerate(allocations) if each.offset is not None}
    order = sorted(range(len(buffers)), key=lambda index: (index not in fixed, -buffers[index].size, -index))
    offsets = first_fit(buffers, order, fixed)
    for allocation, offset in zip(allocations, offsets):
        allocation.offset = offset
    return arena_bytes(buffers, offsets)


def _is_planned(tensor: ProgramTensor) -> bool:
    is_placed_state = tensor.storage == "variable" and tensor.offset is not None
    return tensor.bytes > 0 and (tensor.storage == "arena" or is_placed_state)


class _Head:
    """The lifetime of each buffer. A subgraph's scopes lie within that of the operator that calls it."""

    def __init__(self, program: Program, calls: list[list[Call]]) -> None:
        self.program, self.calls = program, calls
        self.tensors = [
            {n: Allocation(t, t.bytes, offset=t.offset) for n, t in enumerate(subgraph.tensors) if _is_planned(t)}
            for subgraph in program
        ]
        self.scratch = [[[Allocation(None, size) for size in kernel_for(c).scratch(c)] for c in each] for each in calls]
        self.scopes = [Scope("", _NEVER)]
        self._walk(0, depth=0, stride=1)
        self._share_npu_scratch()

    @property
    def scope(self) -> int:
        return len(self.scopes) - 1

    def allocations(self) -> list[Allocation]:
        tensors = [each for subgraph in self.tensors for each in subgraph.values()]
        return tensors + [each for subgraph in self.scratch for buffers in subgraph for each in buffers]

    def _among(self, index: int, numbers: list[int]) -> list[Allocation]:
        return [self.tensors[index][number] for number in numbers if number in self.tensors[index]]

    def _touch(self, allocations: list[Allocation]) -> None:
        for allocation in allocations:
            allocation.write(self.scope)
            allocation.last = self.scope

    def _walk(self, index: int, depth: int, stride: int) -> None:
        subgraph = self.program[index]
        self._touch(self._among(index, subgraph.inputs))
        for position, operator in enumerate(subgraph.operators):
            if self.scope > MAX_MICRO_STEPS:
                raise UnknownArenaError(
                    f"it has more than {MAX_MICRO_STEPS:,} operators, the limit for a TFLite Micro plan"
                )
            name = f"{operator.name}_{position}"
            self.scopes.append(Scope(name, self.scopes[-1].step + stride))
            written = self._among(index, operator.outputs) + self.scratch[index][position]
            self._touch(written)
            for called in (operator.options.get(option, -1) for option in _CALLS.get(operator.name, ())):
                if called not in range(len(self.program)) or depth >= MAX_NESTING:
                    raise UnknownArenaError(f"a {operator.name} calls itself, or a subgraph that is missing")
                inner_stride = 0 if operator.name == "CALL_ONCE" else stride
                self.scopes.append(Scope(name, self.scopes[-1].step + inner_stride))
                self._walk(called, depth + 1, inner_stride)
            for allocation in self._among(index, operator.inputs) + written:
                allocation.last = self.scope
        self._touch(self._among(index, subgraph.outputs))

    def _share_npu_scratch(self) -> None:
        """Vela puts an NPU operator's inputs and outputs inside its scratch tensor, even with no offline plan."""
        for index, subgraph in enumerate(self.program):
            for operator in (each for each in subgraph.operators if each.name == ETHOS_U):
                for scratch in self._among(index, operator.inputs[2:3]):
                    if scratch.offset is None:
                        scratch.last = self.scope
                        for number in set(operator.inputs[4:] + operator.outputs):
                            self.tensors[index].pop(number, None)

    def best_bytes(self, alignment: int) -> int:
        owners: dict[int, Allocation] = {}
        lasts = {id(each): each.last for each in self.allocations()}
        for index, subgraph in enumerate(self.program):
            for operator in (each for each in subgraph.operators if each.name in _COPIES):
                pair = self._among(index, operator.inputs[:1] + operator.outputs[:1])
                if len(pair) == 2 and id(pair[1]) not in owners:
                    owner = owners[id(pair[1])] = owners.get(id(pair[0]), pair[0])
                    lasts[id(owner)] = max(lasts[id(owner)], pair[1].last)
        kept = (each for each in self.allocations() if id(each) not in owners)
        buffers = sorted(Buffer(each.first, lasts[id(each)], aligned(each.bytes, alignment)) for each in kept)
        return arena_bytes(buffers, offsets_of(buffers, 0))


class _Tail:
    """Takes what the interpreter takes, in its order, since each piece is aligned."""

    def __init__(self, program: Program, kernels: list[tuple[Call, Kernel]]) -> None:
        self.program, self.kernels = program, kernels
        self.bytes = self.state_bytes = self.scratch_count = 0

    def _take(self, size: int, alignment: int = ALIGNMENT) -> None:
        if size:
            self.bytes = aligned(self.bytes + size, alignment)

    def _take_state(self, size: int) -> None:
        self.state_bytes += size
        self._take(size)

    def load(self, buffer_count: int) -> int:
        """Returns the most that the arena holds before the head is planned. A tiny model needs more for that."""
        self._create()
        preparing = max(self._prepare(), default=0)
        tensors = [tensor for subgraph in self.program for tensor in subgraph.tensors]
        self._take(POINTER_BYTES * self.scratch_count, POINTER_BYTES)
        for tensor in tensors:
            if tensor.storage == "variable" and tensor.offset is None:
                self._take_state(tensor.bytes)
        lists = POINTER_BYTES * len(self.program) + _ALLOCATION_INFO * (len(tensors) + self.scratch_count)
        planning = self._held() + aligned(lists, ALIGNMENT) + _PLANNER_ENTRY * buffer_count + ALIGNMENT
        main = self.program[0]
        for numbers in (main.inputs, main.outputs):
            self._take(POINTER_BYTES * len(numbers))
            for number in numbers:
                self._take(_description_bytes(main.tensors[number]), POINTER_BYTES)
        return max(preparing, planning)

    def _held(self) -> int:
        return self.bytes + _SCRATCH_REQUEST * (self.scratch_count + _SPARE_REQUESTS)

    def _create(self) -> None:
        self._take(sum(_ALLOCATORS), POINTER_BYTES)
        if names := {_variable_name(call) for call, _ in self.kernels if call.name == "VAR_HANDLE"}:
            self._take(_VARIABLES)
            self._take(_VARIABLE * len(names))
        self._take(_BUILTIN_ALLOCATOR, POINTER_BYTES)
        for subgraph in self.program:
            tables = EVAL_TENSOR_BYTES * len(subgraph.tensors) + _NODE * len(subgraph.operators)
            self._take(_SUBGRAPH + tables, POINTER_BYTES)
        for _, kernel in self.kernels:
            self._take(kernel.options_bytes, POINTER_BYTES if kernel.options_bytes % POINTER_BYTES == 0 else 4)
        for _, kernel in self.kernels:
            self._take(kernel.data_bytes)

    def _prepare(self) -> Iterator[int]:
        """For each kernel, what the arena holds while it is prepared."""
        names: dict[int, str] = {}
        assigned: set[str | None] = set()
        for call, kernel in self.kernels:
            if call.name == "VAR_HANDLE":
                names[id(call.output)] = _variable_name(call)
            elif call.name == "ASSIGN_VARIABLE" and (name := names.get(id(call.input(0)))) not in {None, *assigned}:
                assigned.add(name)
                self._take_state(call.input(1).bytes)
            for size in kernel.persistent(call):
                self._take(size)
            self.scratch_count += len(kernel.scratch(call))
            yield self._held() + sum(map(_description_bytes, described_operands(call)))


def _variable_name(call: Call) -> str:
    return f"{call.options.get('container')}/{call.options.get('shared_name')}"


def _description_bytes(tensor: ProgramTensor) -> int:
    """A `TfLiteTensor`, with its zero points if it is quantised."""
    return _TENSOR + (_QUANTIZATION + aligned(4 + 4 * tensor.scales, POINTER_BYTES) if tensor.scales else 0)
