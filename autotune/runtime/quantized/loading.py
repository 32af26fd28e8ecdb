"""`autotune.load_quantized`."""

import re
import warnings
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from autotune.base.errors import UsageError
from autotune.base.settings import PathLike
from autotune.runtime.moe.transformers_backend import fused_activation
from autotune.runtime.quantized.checkpoint import Checkpoint, read_json
from autotune.runtime.quantized.modules import QuantizedExperts, QuantizedLinear
from autotune.runtime.quantized.names import Source, Sources, place
from autotune.runtime.quantized.weight import QuantizedWeight
from autotune.runtime.router import run_untuned
from autotune_kernels.block_scaled.problem import SCALE_BLOCK

Model = TypeVar("Model", bound=nn.Module)

_LINEAR_FORWARDS = "Linear.forward", "FalconLinear.forward", "Conv1D.forward"


def load_quantized(model: Model, folder: PathLike, *, device: torch.device | str | int = "cpu") -> Model:
    """Fill a `transformers` model from a quantised safetensors checkpoint, and return it in evaluation mode.

    The model may have been built on the meta device. Its quantised layers are replaced, and the others keep its dtype.
    """
    from transformers import GenerationConfig, PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a model of transformers; got {type(model).__name__}")
    path = Path(folder).expanduser()
    with torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        run_untuned(_Loader(model, Checkpoint(path), torch.device(device)).load)
    if model.can_generate() and (settings := read_json(path / "generation_config.json")):
        model.generation_config = GenerationConfig.from_dict(settings)
    model.save_pretrained = _refuse_to_save
    return model.to(device).eval()  # type: ignore[no-any-return]


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    """Nothing could load the folder that `save_pretrained` writes, and it may be the checkpoint's own."""
    raise UsageError(
        "a model from load_quantized cannot be saved, because its weights are in the kernels' own layout; "
        "keep or copy the checkpoint that it was loaded from"
    )


class _Loader:
    def __init__(self, model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
        self.model, self.checkpoint, self.device = model, checkpoint, device
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.sources = place(model, checkpoint.names)
        self.in_fp32 = [*(model._keep_in_fp32_modules_strict or ())]
        self.in_fp32 += (model._keep_in_fp32_modules or ()) if model.dtype == torch.float16 else ()

    def load(self) -> None:
        self._check_names()
        _compute_buffers(self.model)
        loaded = {name: self._read(name, self.sources[name]) for name in self.state if name in self.sources}
        for name, weight in list(loaded.items()):
            if isinstance(weight, QuantizedWeight) and name in loaded:
                self._replace_module(name, loaded)
        shared: dict[int, Tensor] = {}
        """What each of the model's tensors became. Tied weights are one tensor, and a checkpoint may have one name."""
        for name, tensor in loaded.items():
            assert isinstance(tensor, Tensor)
            old = self.state[name]
            tensor = nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor
            first = shared.setdefault(id(old), tensor)
            self._set(name, first if first is tensor or torch.equal(first, tensor) else tensor)
        for name, old in self.model.state_dict(keep_vars=True).items():
            if old is self.state.get(name):
                if id(old) not in shared:
                    raise UsageError(f"the checkpoint has no {name}; was the model built from its config?")
                self._set(name, shared[id(old)])

    def _check_names(self) -> None:
        """A tensor for a module that the model lacks is harmless. One that a module would ignore changes the result."""
        ignored = [*(self.model._keys_to_ignore_on_load_unexpected or ())]
        modules, buffers = dict(self.model.named_modules()), dict(self.model.named_buffers())
        skipped = []
        for target in sorted(self.sources.keys() - self.state.keys() - buffers.keys()):
            name = min(next(iter(self.sources[target].values())).names.values())
            if name in buffers or any(re.search(pattern, name) for pattern in ignored):
                continue
            if target.rpartition(".")[0] in modules:
                raise UsageError(f"the model has no place for {name}; was it built from the checkpoint's config?")
            skipped.append(name)
        if skipped:
            warnings.warn(f"skipped {skipped[0]} and {len(skipped) - 1} more, which the model lacks", stacklevel=6)

    def _read(self, name: str, sources: Sources) -> Tensor | QuantizedWeight:
        weights = {position: self._read_one(name, source) for position, source in sorted(sources.items())}
        [first, *others] = weights.values()
        weight = _stack(name, weights) if others or len(first.shape) < self.state[name].dim() == 3 else first
        expected = self.state[name].shape
        if isinstance(weight, QuantizedWeight) and type(self._owner(name)).__name__ == "Conv1D":
            expected = expected[::-1]
        if weight.shape != expected:
            raise UsageError(f"{name} is {list(expected)} in the model, but {list(weight.shape)} in the checkpoint")
        return weight

    def _read_one(self, name: str, source: Source) -> Tensor | QuantizedWeight:
        tensors = {part: self.checkpoint.read(key, self.device) for part, key in source.names.items()}
        # AutoGPTQ saves a bias of zeros for a layer that has none.
        if "bias" in tensors and tensors.pop("bias").any():
            raise UsageError(f"the model has no place for {source.names['bias']}")
        if tensors.keys() == {"weight"}:
            tensor = tensors["weight"]
            if not self.state[name].is_floating_point() or (tensor.is_floating_point() and tensor.itemsize > 1):
                return tensor.to(self._dtype(name))
        scheme = self.checkpoint.scheme
        try:
            if missing := [part for part in scheme.required if part not in tensors and "weight" not in tensors]:
                raise ValueError(f"{missing[0]} is missing, though quantization_config calls for it")
            zeros = tensors.get("qzeros") if scheme.whole_word_zeros else None
            # A layer whose words are all alike is symmetric, and may be in the other version whatever its label says.
            if zeros is not None and zeros.dtype == torch.int32 and len(zeros.unique()) > 1:
                return QuantizedWeight.from_checkpoint(tensors | {"qzeros": zeros + 0x11111111}, "gptq_v2")
            return QuantizedWeight.from_checkpoint(tensors, scheme.format)
        except ValueError as error:
            raise UsageError(f"{source.layer.removesuffix('.weight')}.{error}") from None

    def _replace_module(self, name: str, loaded: dict[str, Any]) -> None:
        """Put in the module that runs a quantised weight, and take what it holds out of `loaded`."""
        path, module = name.rpartition(".")[0], self._owner(name)
        if len(loaded[name].shape) == 3:
            stacks = [loaded.pop(f"{path}.{stack}", None) for stack in ("gate_up_proj", "down_proj")]
            activation = hasattr(module, "_apply_gate") and fused_activation(module)
            if not (activation and all(isinstance(stack, QuantizedWeight) for stack in stacks)):
                raise UsageError(f"{path} must be plain gated experts, with all their weights quantised or none")
            self.model.set_submodule(path, QuantizedExperts(stacks[0], stacks[1], activation))
        elif type(module).forward.__qualname__ in _LINEAR_FORWARDS:
            if module.bias is not None and f"{path}.bias" not in loaded:
                raise UsageError(f"the checkpoint has no {path}.bias; was the model built from its config?")
            self.model.set_submodule(path, QuantizedLinear(loaded.pop(name), loaded.pop(f"{path}.bias", None)))
        else:  # An embedding or a router, which uses its weight in a way of its own.
            loaded[name] = loaded[name].dequantize(self._dtype(name))

    def _owner(self, name: str) -> Any:
        return self.model.get_submodule(name.rpartition(".")[0])

    def _set(self, name: str, tensor: Tensor) -> None:
        setattr(self._owner(name), name.rpartition(".")[2], tensor)

    def _dtype(self, name: str) -> torch.dtype:
        dtype = self.state[name].dtype
        return (
            torch.float32 if dtype.is_floating_point and any(re.search(each, name) for each in self.in_fp32) else dtype
        )


def _stack(name: str, weights: dict[tuple[int, int], Any]) -> Tensor | QuantizedWeight:
    """Join the experts' weights, in order, with each one's gate rows above its up rows."""
    experts, parts = (1 + max(position[axis] for position in weights) for axis in (0, 1))
    first = next(iter(weights.values()))
    if len(weights) < experts * parts or any(
        (type(each), each.shape) != (type(first), first.shape) for each in weights.values()
    ):
        raise UsageError(f"{name} needs a weight of one shape and kind for every expert; some are missing or differ")

    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).view(experts, -1, tensors[0].shape[-1])

    if isinstance(first, Tensor):
        return join(list(weights.values()))
    if not all(weight.is_fp8 for weight in weights.values()):
        raise UsageError(f"{name} is int4, but experts can only be fp8 or unquantised")
    if parts > 1 and first.shape[0] % SCALE_BLOCK:
        raise UsageError(f"{name} needs experts whose width is a multiple of {SCALE_BLOCK}; got {first.shape[0]}")
    values, scales = zip(*((weight.values, weight.scales) for weight in weights.values()), strict=True)
    return QuantizedWeight(join(list(values)), join(list(scales)))


def _compute_buffers(model: Any) -> None:
    """Give values to the meta buffers that no checkpoint holds, such as the rotary frequencies.

    A model computes them where it initialises its weights, which are still on the meta device or yet to be loaded.
    """
    saved, blanks = model.state_dict(), {}
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta and name not in saved:
            path, _, attribute = name.rpartition(".")
            blanks[name] = torch.empty_like(buffer, device="cpu")
            setattr(model.get_submodule(path), attribute, blanks[name])

    def initialise(module: Any, prefix: str, owner: Any) -> None:
        if any(name.startswith(prefix) for name in blanks):
            owner = module if hasattr(module, "_init_weights") else owner
            for name, child in module.named_children():
                initialise(child, f"{prefix}{name}.", owner)
            owner._init_weights(module)

    initialise(model, "", model)
    for name, blank in blanks.items():
        if model.get_buffer(name) is blank and blank.numel() and not blank._version:
            raise UsageError(f"the model does not compute its buffer {name} again, so build it on a real device")
