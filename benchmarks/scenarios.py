"""The models of `models.py`, with random weights. As a program, this runs one step of one, to be recorded."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

sys.path.append(str(Path(__file__).parents[1] / "examples"))

Step = Callable[[Any], list[Tensor]]
"""Runs a model once. Returns its logits, and any gradients."""

CONTEXT = 256
"""Tokens that each sequence has in its cache when it decodes."""


@dataclass(frozen=True)
class Scenario:
    build: Callable[[], tuple[Any, Step]]
    graphed: bool = False
    precision: str | None = None
    fused: bool = False

    def ours(self, model: Any) -> Any:
        """The model that runs under `enable()`. It shares its weights with the given one."""
        if self.fused:
            from fused_llama import fuse

            fuse(model := copy.deepcopy(model, {id(each): each for each in model.parameters()}))
        return model


def _random(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return kind.from_config(config, dtype=dtype).eval()


def _tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device="cuda")


def gpt2_training() -> tuple[Any, Step]:
    model = _random(transformers.AutoModelForCausalLM, transformers.GPT2Config(use_cache=False), torch.bfloat16).train()
    # The whole of the optimiser's work is done, but the weights stay as they are, so that steps can be compared.
    tokens, optimiser = _tokens(model, 16, 1024), torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def step(run: Any) -> list[Tensor]:
        optimiser.zero_grad()
        result = run(tokens, labels=tokens)
        result.loss.backward()
        optimiser.step()
        return [result.logits[0].detach(), *(each.grad for each in model.parameters())]

    return model, step


def bert_inference() -> tuple[Any, Step]:
    model = _random(transformers.AutoModelForSequenceClassification, transformers.BertConfig(), torch.float32)
    tokens = _tokens(model, 32, 256)
    return model, torch.no_grad()(lambda run: [run(tokens).logits])


def _llama() -> Any:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=8, max_position_embeddings=8192, **sizes)
    return _random(transformers.AutoModelForCausalLM, config, torch.bfloat16)


def llama_prefill() -> tuple[Any, Step]:
    model = _llama()
    tokens = _tokens(model, 1, 2048)
    return model, torch.no_grad()(lambda run: [run(tokens, logits_to_keep=1).logits])


def llama_decode() -> tuple[Any, Step]:
    model, filled = _llama(), transformers.DynamicCache()
    tokens, positions = _tokens(model, 16, 1), torch.full((16, 1), CONTEXT, device="cuda")
    for layer in range(model.config.num_hidden_layers):
        filled.update(*torch.randn(2, 16, 8, CONTEXT, 128, device="cuda", dtype=torch.bfloat16), layer)

    @torch.no_grad()
    def step(run: Any) -> list[Tensor]:
        cache = copy.copy(filled)  # So that every step decodes the same position.
        cache.layers = [copy.copy(each) for each in filled.layers]
        return [run(tokens, position_ids=positions, past_key_values=cache).logits]

    return model, step


SCENARIOS = {
    "gpt2-training": Scenario(gpt2_training),
    "bert-tf32x3": Scenario(bert_inference, precision="tf32x3"),
    "llama-decode-graph": Scenario(llama_decode, graphed=True),
    "llama-decode-eager": Scenario(llama_decode),
    "llama-prefill": Scenario(llama_prefill),
    "llama-prefill-fused": Scenario(llama_prefill, fused=True),
}

if __name__ == "__main__":
    scenario = SCENARIOS[sys.argv[1]]
    model, step = scenario.build()
    step(scenario.ours(model))
