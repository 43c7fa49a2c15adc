"""A transformers model by name, for the command line."""

from typing import Any

import torch

from castwise._errors import first_line


def made_up_signal(name: str, model: Any, batch: int, length: int) -> tuple[torch.Tensor, str]:
    """Noise for a transformers model of images or sound, and what it is in words."""
    config, kind = model.config, model.main_input_name
    if kind == "pixel_values":
        side = getattr(config, "image_size", 224)
        sample = torch.randn(batch, getattr(config, "num_channels", 3), side, side)
        inputs = f"{batch} images"
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        sample = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = f"{batch} spectrograms"
    elif kind == "input_values":
        sample, inputs = torch.randn(batch, 320 * length), f"{batch} x {320 * length} samples"
    else:
        raise ValueError(f"cannot make up the input {kind!r} that {name} takes")
    return sample, inputs


def load(name: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError("--model needs transformers: pip install transformers") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        saved_as = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        # A masked language model's head serves only its pretraining.
        is_encoder = saved_as.__name__.endswith(("ForMaskedLM", "ForPreTraining"))
        model = (transformers.AutoModel if is_encoder else saved_as).from_pretrained(
            name, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name!r}: {first_line(error)}") from error
    return model
