"""What `castwise explain` runs: a transformers model or an exported program, with its inputs."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from castwise import _pretrained, _programs
from castwise._explain.explain import explain
from castwise._explain.text import headline
from castwise._plan import Plan

Example = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]

TEXT = (
    "Summarize: The river rose all night, and by morning the lower fields were under water. The "
    "farmers moved their animals to the hill, closed the bridge, and waited for the rain to stop."
)


def of_program(path: Path) -> Example:
    program = _programs.load(path)
    if program.example_inputs is None:
        raise ValueError(f"{path} has no example inputs")
    for module in program.graph_module.modules():
        # They assert the dtypes of an fp32 run.
        target = torch.ops.aten._assert_tensor_metadata.default
        for node in module.graph.find_nodes(op="call_function", target=target):
            module.graph.erase_node(node)
        module.recompile()
    args, kwargs = program.example_inputs
    return torch.export.unflatten(program), args, kwargs


def of_pretrained(name: str, text: str) -> Example:
    """A language model gets real text, because outliers depend on the input."""
    model = _pretrained.load(name)
    import transformers

    torch.manual_seed(0)
    if model.main_input_name == "input_ids":
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load the tokenizer of {name!r}: {error}") from None
        sample = tokenizer(text, return_tensors="pt", truncation=True).input_ids
        if sample.numel() == 0:
            raise ValueError(f"the tokenizer of {name!r} finds no token in the text")
    else:
        sample, _ = _pretrained.made_up_signal(name, model, 1, 128)
    kwargs = {model.main_input_name: sample}
    if model.config.is_encoder_decoder and model.can_generate():
        kwargs["decoder_input_ids"] = model.generate(sample, max_new_tokens=16, do_sample=False)
    return model, (), kwargs


def describe(plan: Plan, example: Example, dtype: torch.dtype) -> str:
    with plan.apply(example[0]):
        report = explain(*example, dtype=dtype)
    names = "".join(f"\n  {name}" for name in plan.fp32_modules)
    return f"Modules to keep in fp32: {len(plan.fp32_modules)}{names}\n{headline(report)}"


def by_original_names(plan: Plan) -> Plan:
    """An unflattened program has a module for each call: "name", "name@1" and so on."""
    names = dict.fromkeys(re.sub(r"@\d+", "", name) for name in plan.fp32_modules)
    return dataclasses.replace(plan, fp32_modules=list(names))
