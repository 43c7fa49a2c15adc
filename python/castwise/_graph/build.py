"""Adding nodes, each with the fake value that it gives, to an FX graph."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
#: A node, or for an op with several results a sequence of nodes.
Value = Any


def fake_of(value: Value) -> Any:
    return fx.map_arg(value, lambda node: node.meta.get("val"))


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def with_dtype(fake: Tensor, dtype: torch.dtype) -> Tensor:
    if fake.dtype == dtype:
        return fake
    return fake.new_empty_strided(fake.shape, fake.stride(), dtype=dtype)


def add(graph: fx.Graph, source: fx.Node, op: Any, args: Any, kwargs: Any, fake: Any) -> Value:
    """A call that stands for `source`, or for part of it."""
    is_source = op is source.target
    name = source.name if is_source else None
    node = graph.create_node("call_function", op, tuple(args), dict(kwargs), name)
    dropped = ("tensor_meta",) if is_source else ("tensor_meta", "unbacked_bindings")
    node.meta = {key: value for key, value in source.meta.items() if key not in dropped}
    node.meta["val"] = fake
    if not isinstance(fake, list | tuple):
        return node
    return [add(graph, source, operator.getitem, (node, i), {}, v) for i, v in enumerate(fake)]


def add_cast(graph: fx.Graph, source: fx.Node, value: fx.Node, dtype: torch.dtype) -> fx.Node:
    """One that always copies."""
    fake = fake_of(value)
    op, options = (aten.clone, {}) if fake.dtype == dtype else (aten._to_copy, {"dtype": dtype})
    node: fx.Node = add(graph, source, op.default, (value,), options, op(fake, **options))
    return node


def in_dtype(graph: fx.Graph, source: fx.Node, value: fx.Node, dtype: torch.dtype) -> fx.Node:
    return value if fake_of(value).dtype == dtype else add_cast(graph, source, value, dtype)


def named_arguments(node: fx.Node) -> dict[str, Any]:
    names = (argument.name for argument in node.target._schema.arguments)  # type: ignore[union-attr]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def nodes_in(value: Any) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    fx.map_arg(value, nodes.append)
    return nodes


def written_by(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    given = named_arguments(node)
    names = [a.name for a in node.target._schema.arguments if a.alias_info and a.is_write]
    if given.get("training") or given.get("use_input_stats"):  # Their schemas do not say so.
        names += ["running_mean", "running_var"]
    return nodes_in([given.get(name) for name in names])
