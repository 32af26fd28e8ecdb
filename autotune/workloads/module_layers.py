"""Reading the layers of a `transformers` model from its modules."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from autotune.base.process import describe
from autotune.base.text import Note
from autotune.runtime.moe.transformers_backend import fused_activation
from autotune.workloads import meta_model
from autotune.workloads.layers import EXPERTS, LINEARS, Experts, Int4, Layer, Linear, Model, Projections, Split
from autotune.workloads.module_roles import Sublayer, find_sublayers
from autotune.workloads.module_weights import find_linears
from autotune.workloads.quantization import Place, experts_format, weight_format

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_QUANTIZABLE = "Linear", "FalconLinear", "Conv1D"
"""Other modules, such as routers, use their weights as plain tensors."""


def build_and_read(config: dict[str, Any], quantization: Any, tp: int) -> tuple[Model | None, list[str]]:
    """Return the layers, or None if `transformers` cannot build the model, and the notes for the user."""
    notes: list[str] = []
    model = meta_model.build(config, notes.append)
    try:
        return None if model is None else _read_model(model, quantization, tp, notes.append), notes
    except (AttributeError, ImportError) as error:  # The release of `transformers` is too old, or too new.
        return None, [f"could not read the layers of {type(model).__name__} ({describe(error)})"]


def _read_model(model: Any, quantization: Any, tp: int, note: Note) -> Model:
    linears = {
        path: replace(linear, in_block=bool(_INDEX.search(path)))
        for path, linear in find_linears(model).items()
        if linear.outputs and linear.inputs
    }
    sublayers, experts = list(find_sublayers(model, linears)), dict(_find_experts(model))
    splits = _planned_splits(model, linears)
    if tp > 1:
        note("split the layers " + ("by the model's tensor-parallel plan" if splits else "by heads and by MLP width"))
    for path, split in (splits or _usual_splits(model, linears, sublayers)).items():
        linears[path] = replace(linears[path], split=split)
    if quantization:
        _quantize(model, quantization, linears, experts, note)
    layers = Counter([*_grouped(linears, sublayers), *experts.values()])
    weights = _count_weights(model, dict.fromkeys(linears, LINEARS) | dict.fromkeys(experts, EXPERTS))
    return Model([layer.repeated(times) for layer, times in layers.items()], weights=weights)


def _find_experts(model: nn.Module) -> Iterator[tuple[str, Experts]]:
    """Yield the modules that take an `experts_implementation`, which gives them the attributes that are read here."""
    module: Any
    for path, module in model.named_modules():
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            count, *sizes = module.down_proj.shape
            hidden, width = sizes[::-1] if module.is_transposed else sizes
            block = model.get_submodule(path.rpartition(".")[0])
            top_k = next((each.top_k for each in block.modules() if hasattr(each, "top_k")), None)
            if isinstance(top_k, int) and 0 < top_k <= count and hidden and width:
                layout, activation = "NN" if module.is_transposed else "NT", fused_activation(module)
                yield path, Experts(count, top_k, hidden, width, 1, activation, module.has_gate, layout)


def _quantize(model: Any, config: Any, linears: dict[str, Linear], experts: dict[str, Experts], note: Note) -> None:
    modules, head = dict(model.named_modules()), model.get_output_embeddings()
    names = meta_model.checkpoint_names(model, [*linears, *experts])
    for path, linear in linears.items():
        if type(modules.get(path)).__name__ in _QUANTIZABLE and not linear.fp32:
            place: Place = "head" if modules[path] is head else "block" if linear.in_block else "other"
            found = weight_format(config, names[path], place, note)
            if linear.outputs > 1 or not isinstance(found, Int4):  # Quantisers skip a shared expert's gate.
                linears[path] = replace(linear, quantized=found)
    for path, layer in experts.items():
        experts[path] = replace(layer, quantized=experts_format(config, names[path], bool(layer.activation), note))


def _usual_splits(model: Any, linears: Mapping[str, Linear], sublayers: Sequence[Sublayer]) -> dict[str, Split]:
    """Split a model as Megatron-LM does: each sublayer by its heads or its width, and the head by its outputs."""
    splits: dict[str, Split] = {}
    for sublayer in sublayers:
        if sublayer.last and linears[sublayer.last].in_block:
            splits |= {**dict.fromkeys(sublayer.first, "outputs"), sublayer.last: "inputs"}
    head = model.get_output_embeddings()
    heads = [path for path, module in model.named_modules() if module is head or path == "classifier"]
    return splits | {path: "gathered" for path in heads if path in linears}


def _planned_splits(model: Any, linears: Mapping[str, Linear]) -> dict[str, Split]:
    """Return the splits of the model's own plan, or none if it has no plan for the layers in its blocks."""
    plan, splits = model.tp_plan or {}, dict[str, Split]()
    for path, linear in linears.items():
        style = plan.get(_INDEX.sub("*", path), "")
        if linear.batch > 1:  # The plan's styles mean the opposite for Llama 4's experts, which are stored transposed.
            style = {"packed_rowwise": "colwise", "colwise": "rowwise"}.get(style, style)
        if "colwise" in style:
            splits[path] = "outputs" if style.endswith("colwise") else "gathered"
        elif "rowwise" in style:
            splits[path] = "inputs"
    return splits if any(linears[path].in_block for path in splits) else {}


def _grouped(linears: Mapping[str, Linear], sublayers: Sequence[Sublayer]) -> Iterator[Layer]:
    """Yield the layers in the model's order, with those that multiply the same input together."""
    groups: dict[str, Layer | None] = dict(linears)
    for sublayer in sublayers:
        for path in [*sublayer.first, *filter(None, [sublayer.last])]:
            # The values' heads may have another size than the keys'. A gathered output need not hold whole heads.
            size = linears[path].inputs if path == sublayer.last else linears[path].outputs
            if size % sublayer.head_dim == 0 and linears[sublayer.first[0]].split == "outputs":
                groups[path] = replace(linears[path], head_dim=sublayer.head_dim)
        paths = sublayer.first[sublayer.cross :]
        parts: list[Any] = [groups[path] for path in paths]
        if parts and parts[0].batch == 1 and len({(part.inputs, part.layout, part.quantized) for part in parts}) == 1:
            parts = [replace(parts[0], outputs=width) for width in sublayer.packed] or parts
            groups |= dict.fromkeys(paths)
            groups[paths[0]] = Projections(tuple(parts), bool(sublayer.packed), sublayer.activation)
    return filter(None, groups.values())


def _count_weights(model: nn.Module, kinds: Mapping[str, str]) -> Counter[str]:
    """Count the weights of each kind of layer. One that a listed layer shares, as a tied head does, is that layer's."""
    found: dict[nn.Parameter, str] = {}
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if listed := kinds.get(path) or kinds.get(f"{path}.{name}"):
                found[weight] = listed
            found.setdefault(weight, "embeddings" if isinstance(module, nn.Embedding) else type(module).__name__)
    counts = Counter[str]()
    for weight, kind in found.items():
        counts[kind] += weight.numel()
    return counts
