"""A small decoder with random weights, which needs no download."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 768, 12, 4, 4096, 4096

KeysAndValues = dict[nn.Module, torch.Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, past: KeysAndValues) -> torch.Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        is_prompt = self not in past
        past[self] = qkv[1:] if is_prompt else torch.cat([past[self], qkv[1:]], dim=-2)
        keys, values = past[self]
        heads = functional.scaled_dot_product_attention(qkv[0], keys, values, is_causal=is_prompt)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.mlp(x)
        return result


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(
        self, tokens: torch.Tensor, start: int = 0, past: KeysAndValues | None = None
    ) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions.weight[start : start + tokens.shape[1]]
        for block in self.blocks:
            x = block(x, {} if past is None else past)
        logits: torch.Tensor = self.head(x)
        return logits

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        """Decodes `count` tokens greedily, and returns the logits of the first."""
        past: KeysAndValues = {}
        logits = first = self.forward(prompt, 0, past)[:, -1:]
        for position in range(prompt.shape[1], prompt.shape[1] + count - 1):
            logits = self.forward(logits.argmax(-1), position, past)
        return first
