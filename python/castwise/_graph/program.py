"""From an fp32 ExportedProgram to a mixed-precision one: its signature and its weights."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from castwise._graph import build, passes
from castwise._graph.build import fake_of, is_float
from castwise._graph.lower import Lowering
from castwise._tensors import tensors_in


@dataclasses.dataclass(frozen=True)
class Conversion:
    program: ExportedProgram
    casts_before_passes: int
    casts: int


def convert_program(
    program: ExportedProgram, dtype: torch.dtype, fp32_modules: Collection[str], has_regions: bool
) -> Conversion:
    """`has_regions` says that the export ran under autocast, and so kept its disabled regions."""
    sources = program.graph.find_nodes(op="placeholder")
    signature = copy.deepcopy(program.graph_signature)
    state: dict[Any, Any] = {**program.state_dict, **program.constants}
    stored = {
        spec.arg.name: state[spec.target]
        for spec in signature.input_specs
        if isinstance(state.get(spec.target), Tensor)
    }
    fakes = tensors_in([node.meta.get("val") for node in program.graph.nodes])
    fake_mode = detect_fake_mode(fakes)
    if fake_mode is None or fake_mode.shape_env is None:
        raise ValueError("castwise.convert: the program has no tensors")

    lowering = Lowering(fp32_modules, None if has_regions else set())
    placeholders = []
    for source, spec in zip(sources, signature.input_specs, strict=True):
        fake = source.meta.get("val")
        is_table = spec.kind not in (InputKind.PARAMETER, InputKind.USER_INPUT)
        is_activation = is_float(fake) and not (is_table and sum(n > 1 for n in fake.shape) < 2)
        placeholders.append(lowering.add_placeholder(source, fake, is_activation))
        if spec.kind == InputKind.USER_INPUT:
            lowering.checked_inputs.add(placeholders[-1])
    weights = {node: stored[node.name] for node in placeholders if node.name in stored}
    ties = _ties(weights)
    sharing = _overlaps({node: tensor for node, tensor in weights.items() if node not in ties})
    overlapping = {*sharing, *sharing.values()}

    devices = {fake.device.type for fake in fakes} - {"meta"}
    with fake_mode, fake_mode.shape_env.ignore_fresh_unbacked_symbols(), torch.no_grad():
        inputs = [ties.get(node, node) for node in placeholders]
        results = list(lowering.inline(program.graph_module, inputs, dict.fromkeys(devices, dtype)))
        originals: Any = program.graph.output_node().args[0]
        for index, spec in enumerate(signature.output_specs):
            if spec.kind != OutputKind.USER_OUTPUT and is_float(old := fake_of(originals[index])):
                results[index] = build.in_dtype(
                    lowering.graph, originals[index], results[index], old.dtype
                )
        module = lowering.finish(results)
        casts_before = passes.count_casts(module)
        passes.optimize(module, weights.keys() - overlapping, sharing)
        for twin, first in ties.items():
            twin.meta["val"] = fake_of(first)

    outputs: Any = module.graph.output_node().args[0]
    for spec, result in zip(signature.output_specs, outputs, strict=True):
        if isinstance(result, fx.Node):
            spec.arg = dataclasses.replace(spec.arg, name=result.name)
    memo: dict[int, Any] = {}  # One for all, so that views of one tensor stay so.
    copies = {
        node: _copy(tensor, fake_of(node).dtype, memo if node in overlapping else None)
        for node, tensor in weights.items()
        if node not in ties
    }
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if node in weights:
            state[spec.target] = copies[ties.get(node, node)]
    module.meta.update(program.graph_module.meta)
    # Signatures of submodules name nodes that may be gone.
    root, *calls = copy.deepcopy(program.module_call_graph)
    converted = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=signature,
        state_dict={name: state[name] for name in program.state_dict},
        range_constraints=dict(program.range_constraints),
        module_call_graph=[root, *(dataclasses.replace(call, signature=None) for call in calls)],
        example_inputs=program.example_inputs,
        constants={name: state[name] for name in program.constants},
        verifiers=program.verifiers,
    )
    converted._guards_code = list(program._guards_code)
    return Conversion(converted, casts_before, passes.count_casts(module))


def _ties(weights: dict[fx.Node, Tensor]) -> dict[fx.Node, fx.Node]:
    """Maps a weight to an earlier one that is the same tensor."""
    firsts: dict[object, fx.Node] = {}
    ties = {}
    for node, tensor in weights.items():
        layout = (tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride())
        key = (tensor.untyped_storage()._cdata, type(tensor), *layout)
        if (first := firsts.setdefault(key, node)) is not node:
            ties[node] = first
    return ties


def _overlaps(weights: dict[fx.Node, Tensor]) -> dict[fx.Node, fx.Node]:
    """Maps a weight to the first of those whose memory it overlaps."""

    def extent(node: fx.Node) -> tuple[int, Any, Any]:
        tensor = weights[node]
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        start = tensor.storage_offset() * tensor.itemsize
        return tensor.untyped_storage()._cdata, start, start + span * tensor.itemsize

    groups: list[list[fx.Node]] = []
    reach = (0, 0)
    for node in sorted(weights, key=extent):
        storage, start, end = extent(node)
        if (storage, start) >= reach:
            groups.append([])
        groups[-1].append(node)
        reach = max(reach, (storage, end))
    return {node: min(group) for group in groups for node in group if node is not min(group)}


def _copy(tensor: Tensor, dtype: torch.dtype, memo: dict[int, Any] | None) -> Tensor:
    data = tensor.detach()
    data = data.to(dtype, copy=True) if memo is None else copy.deepcopy(data, memo)
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
