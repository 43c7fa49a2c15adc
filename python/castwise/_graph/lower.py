"""Rewrites an fp32 graph with the casts that the engine would make, spelled out."""

import dataclasses
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from castwise._graph import build
from castwise._graph.build import Value, aten, fake_of, is_float, nodes_in
from castwise._graph.record import Recorder, Regions, rule_of
from castwise._tensors import tensors_in


class ConversionError(ValueError):
    pass


@dataclasses.dataclass
class Lowering:
    """Writes one flat graph: regions of autocast and of grad mode are inlined into it."""

    fp32_modules: Collection[str]
    #: The nodes that depend on a weight or on a floating-point input, or None to take all for such.
    activations: set[fx.Node] | None
    recorder: Recorder = dataclasses.field(default_factory=Recorder)
    graph: fx.Graph = dataclasses.field(default_factory=fx.Graph)
    #: The subgraphs that remain, by attribute name.
    branches: dict[str, fx.GraphModule] = dataclasses.field(default_factory=dict)
    checked_inputs: set[fx.Node] = dataclasses.field(default_factory=set)

    def add_placeholder(self, source: fx.Node, fake: Any, is_activation: bool) -> fx.Node:
        node = self.graph.node_copy(source)
        node.name = source.name  # FX would rename one that shadows a builtin, such as `input`.
        node.meta["val"] = fake
        node.meta.pop("tensor_meta", None)
        if is_activation and self.activations is not None:
            self.activations.add(node)
        return node

    def inline(self, module: fx.GraphModule, inputs: Sequence[Value], regions: Regions) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                try:
                    values[node] = self.call(node, args, kwargs, regions)
                except ConversionError:
                    raise
                except Exception as error:
                    raise ConversionError(
                        f'castwise.convert: cannot convert the node "{node.name}" '
                        f"({node.target}): {error}"
                    ) from error
        return fx.map_arg(module.graph.output_node().args[0], values.__getitem__)

    def call(self, node: fx.Node, args: Any, kwargs: Any, regions: Regions) -> Value:
        op = node.target
        if op is operator.getitem and not isinstance(args[0], fx.Node):
            return args[0][args[1]]
        if op is aten._assert_tensor_metadata.default and args[0] not in self.checked_inputs:
            return None
        if isinstance(op, torch._ops.HigherOrderOperator):
            return self.call_subgraph(node, op.name(), args, kwargs, regions)
        if getattr(op, "namespace", None) == "castwise":
            raise NotImplementedError("a 4-bit layer does not run without castwise")

        inputs = nodes_in((args, kwargs))
        active = self.activations
        is_activation = (
            active is None or op is aten.embedding.default or not active.isdisjoint(inputs)
        )
        if not self.has_dtype_to_decide(node, inputs):
            value = build.add(self.graph, node, op, args, kwargs, node.meta.get("val"))
        elif self.is_in_fp32_module(node):
            value = self.recorder.record(self.graph, node, {}, self.widened(node, (args, kwargs)))
        else:
            value = self.recorder.record(
                self.graph, node, regions if is_activation else {}, (args, kwargs)
            )
        if is_activation:
            self.mark_active([value, *self.written(node, (args, kwargs))])
        return value

    def mark_active(self, value: Value) -> None:
        if self.activations is not None:
            self.activations.update(
                each for each in nodes_in(value) if is_float(fake_of(each)) or _is_complex(each)
            )

    @staticmethod
    def has_dtype_to_decide(node: fx.Node, inputs: list[fx.Node]) -> bool:
        return (
            isinstance(node.target, torch._ops.OpOverload)
            and any(is_float(fake_of(each)) for each in inputs)
            and (bool(tensors_in(node.meta.get("val"))) or node.target._schema.is_mutable)
        )

    def is_in_fp32_module(self, node: fx.Node) -> bool:
        stack = node.meta.get("nn_module_stack") or {}
        return any(path in self.fp32_modules for path, _ in stack.values())

    @staticmethod
    def written(node: fx.Node, arguments: Any) -> list[fx.Node]:
        """Those of the new arguments that stand where `node` writes."""
        targets = build.written_by(node)
        pairs = zip(nodes_in((node.args, node.kwargs)), nodes_in(arguments), strict=False)
        return [new for old, new in pairs if old in targets] if targets else []

    def widened(self, node: fx.Node, arguments: Any) -> Any:
        written = self.written(node, arguments)

        def widen(value: fx.Node) -> fx.Node:
            fake = fake_of(value)
            if not is_float(fake) or fake.dtype.itemsize != 2 or value in written:
                return value
            return build.add_cast(self.graph, node, value, torch.float32)

        return fx.map_arg(arguments, widen)

    def call_subgraph(
        self, node: fx.Node, name: str, args: Any, kwargs: Any, regions: Regions
    ) -> Value:
        if name == "wrap_with_autocast":
            device, dtype, enabled, _, body, *inputs = args
            inner = {other: low for other, low in regions.items() if other != device}
            if enabled:
                inner[device] = dtype or regions.get(device) or torch.get_autocast_dtype(device)
            return self.inline(body, inputs, inner)
        if name == "wrap_with_set_grad_enabled":
            enabled, body, *inputs = args
            return self.inline(body, inputs if enabled else self.detached(node, inputs), regions)
        value = (
            self.cond(node, args, regions) if name == "cond" else self.opaque(node, args, kwargs)
        )
        self.mark_active(value)
        return value

    def detached(self, node: fx.Node, inputs: Any) -> Any:
        def detach(value: fx.Node) -> Any:
            if not is_float(fake := fake_of(value)):
                return value
            alias = build.add(self.graph, node, aten.detach.default, (value,), {}, fake.detach())
            if self.activations is not None and value in self.activations:
                self.activations.add(alias)
            return alias

        return fx.map_arg(inputs, detach)

    def attach(self, module: fx.GraphModule) -> fx.Node:
        name = f"submod_{len(self.branches)}"
        self.branches[name] = module
        return self.graph.get_attr(name)

    def cond(self, node: fx.Node, args: Any, regions: Regions) -> Value:
        """The branches must agree on their dtypes, so each result takes the wider of its two."""
        predicate, *bodies, operands = args
        inner = [Lowering(self.fp32_modules, self.activations, self.recorder) for _ in bodies]
        results = []
        for lowering, body in zip(inner, bodies, strict=True):
            inputs = [
                lowering.add_placeholder(source, fake_of(value), value in (self.activations or ()))
                for source, value in zip(
                    body.graph.find_nodes(op="placeholder"), operands, strict=True
                )
            ]
            results.append(list(lowering.inline(body, inputs, regions)))
        fakes = list(node.meta["val"])
        for index, pair in enumerate(zip(*results, strict=True)):
            if is_float(fakes[index]):
                dtype = torch.promote_types(*(fake_of(value).dtype for value in pair))
                fakes[index] = build.with_dtype(fakes[index], dtype)
                for lowering, values in zip(inner, results, strict=True):
                    values[index] = build.in_dtype(lowering.graph, node, values[index], dtype)
        modules = [
            self.attach(each.finish(values)) for each, values in zip(inner, results, strict=True)
        ]
        return build.add(
            self.graph, node, node.target, (predicate, *modules, operands), {}, tuple(fakes)
        )

    def opaque(self, node: fx.Node, args: Any, kwargs: Any) -> Value:
        """A subgraph with nothing to lower can run as it was exported."""

        def restore(new: Any, old: Any) -> Any:
            if isinstance(new, fx.GraphModule):
                if _has_op_to_lower(new):
                    raise NotImplementedError(
                        "of subgraphs with a matmul, only cond's are supported"
                    )
                return self.attach(new)
            if isinstance(new, list | tuple):
                return type(new)([restore(*pair) for pair in zip(new, old, strict=True)])
            if isinstance(new, fx.Node) and is_float(fake_of(new)):
                return build.in_dtype(self.graph, node, new, fake_of(old).dtype)
            return new

        options = {name: restore(value, node.kwargs[name]) for name, value in kwargs.items()}
        return build.add(
            self.graph, node, node.target, restore(args, node.args), options, node.meta["val"]
        )

    def finish(self, results: Sequence[Value]) -> fx.GraphModule:
        self.graph.output(tuple(results))
        for node in reversed(self.graph.nodes):
            if node.target is operator.getitem and not node.users:
                self.graph.erase_node(node)
        return fx.GraphModule(self.branches, self.graph)


def _is_complex(node: fx.Node) -> bool:
    return any(tensor.is_complex() for tensor in tensors_in(fake_of(node)))


def _has_op_to_lower(module: fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    ops = (node.target for graph in graphs for node in graph.nodes)
    return any(isinstance(op, torch._ops.OpOverload) and rule_of(op) == "lower" for op in ops)
