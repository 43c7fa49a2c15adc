"""Shows an FX graph to the C++ passes, and makes the changes that they decide on."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from castwise._graph import build
from castwise._graph.build import aten, fake_of, is_float, nodes_in
from castwise._graph.record import is_composite, rule_of
from castwise._native import native
from castwise._tensors import tensors_in

Kind = native.Kind
_DTYPES = {
    torch.bfloat16: native.Dtype.BF16,
    torch.float16: native.Dtype.FP16,
    torch.float32: native.Dtype.FP32,
    torch.float64: native.Dtype.FP64,
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _DTYPES.items()}
_VIEWS = """alias chunk clone contiguous detach diagonal expand flatten movedim narrow permute
reshape select slice split split_with_sizes squeeze swapaxes t transpose unbind unflatten unfold
unsqueeze view _unsafe_view"""
_JOINS = "cat concat concatenate embedding gather hstack index_select repeat stack tile vstack"
_MOVES = {f"aten::{name}": Kind.VIEW for name in _VIEWS.split()}
_MOVES |= {f"aten::{name}": Kind.JOIN for name in _JOINS.split()}


def count_casts(module: fx.GraphModule) -> int:
    """Those that change a float's dtype."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return sum(
        _is_cast(node) and fake_of(node).dtype != fake_of(node.args[0]).dtype
        for graph in graphs
        for node in graph.nodes
    )


def optimize(
    module: fx.GraphModule, weights: Collection[fx.Node], sharing: Mapping[fx.Node, fx.Node]
) -> None:
    """In place. The placeholders among `weights` may get a lower dtype.

    `sharing` maps a placeholder to an earlier one whose memory it overlaps.
    """
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            optimize(child, (), {})
    graph = module.graph
    nodes = list(graph.nodes)
    ids = {node: index for index, node in enumerate(nodes)}
    inputs = [[sharing[node]] if node in sharing else _inputs_of(node) for node in nodes]
    described = [
        _describe(node, each, ids, node in weights)
        for node, each in zip(nodes, inputs, strict=True)
    ]

    placed: list[fx.Node] = []
    decided = native.optimize(described)
    for index, result in enumerate(decided):
        new_inputs = [placed[each] for each in result.inputs]
        if result.kind == Kind.CAST:
            # A new cast goes right before the node that it is for.
            place = nodes[next(d.origin for d in _from(decided, index) if d.origin >= 0)]
            with graph.inserting_before(place):
                cast = build.add_cast(graph, place, new_inputs[0], _TORCH_DTYPES[result.dtype])
            placed.append(cast)
            continue
        node = nodes[result.origin]
        if node.op != "placeholder" and new_inputs != inputs[result.origin]:
            _rewire(node, new_inputs)
        if result.dtype != described[result.origin].dtype:
            _retype(node, _TORCH_DTYPES[result.dtype])
        placed.append(node)
    for node, description in zip(reversed(nodes), reversed(described), strict=True):
        if description.kind == Kind.CAST:
            graph.erase_node(node)
    module.recompile()


def _from(items: Sequence[Any], start: int) -> Any:
    return (items[index] for index in range(start, len(items)))


def _inputs_of(node: fx.Node) -> list[fx.Node]:
    return nodes_in((node.args, node.kwargs))


def _rewire(node: fx.Node, inputs: list[fx.Node]) -> None:
    each = iter(inputs)
    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(each))


def _retype(node: fx.Node, dtype: torch.dtype) -> None:
    node.meta["val"] = pytree.tree_map_only(
        Tensor, lambda fake: build.with_dtype(fake, dtype), node.meta["val"]
    )


def _is_cast(node: fx.Node) -> bool:
    """One that changes nothing but the dtype."""
    if getattr(node.target, "overloadpacket", None) not in (aten.to, aten._to_copy):
        return False
    source, result = fake_of(node.args[0]), fake_of(node)
    memory_format = build.named_arguments(node).get("memory_format")
    return (
        source.dtype in _DTYPES
        and result.dtype in _DTYPES
        and source.device == result.device
        and memory_format in (None, torch.preserve_format)
        and len(node.all_input_nodes) == 1
    )


def _kind_of(node: fx.Node, is_weight: bool) -> "native.Kind":
    if node.op != "call_function":
        ends = {"placeholder": Kind.WEIGHT if is_weight else Kind.INPUT, "output": Kind.OUTPUT}
        return ends.get(node.op, Kind.OTHER)
    if _is_cast(node):
        return Kind.CAST
    op: Any = node.target
    if op is operator.getitem:
        is_piece = _kind_of(_inputs_of(node)[0], False) == Kind.VIEW
        return Kind.VIEW if is_piece else Kind.OTHER
    if not isinstance(op, torch._ops.OpOverload) or op is aten.view.dtype or not node.args:
        return Kind.OTHER
    moved = tensors_in(fake_of(node.args[0]))
    if not moved or op._schema.is_mutable or any(t.dtype not in _DTYPES for t in moved):
        return Kind.OTHER
    if op is aten.dropout.default and not build.named_arguments(node)["train"]:
        return Kind.VIEW
    return _MOVES.get(op._schema.name, Kind.OTHER)


def _aliased_by(node: fx.Node, kind: "native.Kind", inputs: list[fx.Node]) -> list[fx.Node]:
    op: Any = node.target
    if kind == Kind.CAST:
        copies = op.overloadpacket is aten._to_copy or build.named_arguments(node).get("copy")
        return [] if copies or fake_of(node).dtype != fake_of(inputs[0]).dtype else inputs
    if kind == Kind.VIEW:
        return [] if op is aten.clone.default else inputs[:1]
    if node.op == "placeholder" or op is operator.getitem:
        return inputs
    if kind != Kind.OTHER or not isinstance(op, torch._ops.OpOverload):
        return []
    given = build.named_arguments(node)
    declared = nodes_in([given.get(a.name) for a in op._schema.arguments if a.alias_info])
    # A composite op may return its input without saying so, as type_as and einsum do.
    results = tensors_in(node.meta.get("val"))
    if is_composite(op) and rule_of(op) == "keep":
        dtypes = {result.dtype for result in results}
        return declared + [n for n in inputs if is_float(v := fake_of(n)) and v.dtype in dtypes]
    shares = torch._C._is_alias_of  # type: ignore[attr-defined]
    return declared + [
        n for n in inputs if is_float(v := fake_of(n)) and any(shares(v, r) for r in results)
    ]


def _pinned_by(node: fx.Node, inputs: list[fx.Node]) -> list[fx.Node]:
    """What it writes to; and what it reads by address, which must stay as it is too."""
    op = node.target
    if isinstance(op, torch._ops.HigherOrderOperator):
        modules = node.graph.owning_module.modules()  # type: ignore[union-attr]
        graphs = (m.graph for m in modules if isinstance(m, fx.GraphModule))
        inner = (n for graph in graphs if graph is not node.graph for n in graph.nodes)
        return inputs if any(map(build.written_by, inner)) else []
    return inputs[:1] if "as_strided" in str(op) else build.written_by(node)


def _describe(
    node: fx.Node, inputs: list[fx.Node], ids: Mapping[fx.Node, int], is_weight: bool
) -> "native.Node":
    kind, fake = _kind_of(node, is_weight), fake_of(node)
    first = next(iter(tensors_in(fake)), None) if kind == Kind.VIEW else fake
    dtype = _DTYPES.get(getattr(first, "dtype", None), native.Dtype.OTHER)  # type: ignore[arg-type]
    is_tensor = isinstance(fake, Tensor) and fake.layout == torch.strided

    def positions(chosen: list[fx.Node]) -> list[int]:
        members = set(chosen)
        return [at for at, each in enumerate(inputs) if each in members]

    return native.Node(
        kind,
        dtype,
        min(math.prod([_typical(size) for size in fake.shape]), 2**60) if is_tensor else -1,
        is_tensor and _is_dense(fake),
        [ids[each] for each in inputs],
        len(nodes_in(node.args[0])) if kind in (Kind.VIEW, Kind.JOIN) else 0,
        positions(_aliased_by(node, kind, inputs)),
        positions(_pinned_by(node, inputs)),
    )


def _typical(size: Any) -> int:
    """A dynamic size counts as the example's, without a guard on it."""
    return size if isinstance(size, int) else int(size.node.hint or 64)


def _is_dense(fake: Tensor) -> bool:
    dims = [
        (size, stride)
        for size, stride in zip(fake.shape, fake.stride(), strict=True)
        if not statically_known_true(size == 1)
    ]
    expected = 1
    for size, stride in sorted(dims, key=lambda dim: _typical(dim[1])):
        if not statically_known_true(stride == expected):
            return False
        expected *= size
    return True
