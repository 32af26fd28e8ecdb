"""`load_quantized`, on small models of `transformers` that the tests quantise."""

import codecs
import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import autotune
from autotune import dispatch
from support import DEVICE, assert_near, needs_gpu, runs
from support.checkpoints import pack, pack_fp8, quantize, words

SIZES = {"vocab_size": 48, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
ASYMMETRIC = {"group_0": {"weights": {"num_bits": 4, "symmetric": False}}}
CONFIGS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "desc_act": True},
    "gptq_v2": {"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "version": "GEMM"},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": ASYMMETRIC,
    },
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
Q_PROJ = "model.layers.0.self_attn.q_proj"
TOKENS = torch.tensor([[3, 9, 27, 5]])


def qwen(**changes):
    """It has biases, rotary frequencies that no checkpoint holds, and an output layer tied to its embedding."""
    return transformers.Qwen2Config(**SIZES | HEADS | {"tie_word_embeddings": True, "initializer_range": 0.1} | changes)


def build(config, dtype=torch.float32, device="meta"):
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype)


def save_quantized(config, folder, format, skip=("embed", "o_proj", ".gate.", "wte", "wpe")):
    """Write a checkpoint in two shards, and return an ordinary model that has the weights which it stands for."""
    model = build(config, device="cpu")
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1)
    model.save_pretrained(folder / "dense")
    dense, tensors = load_file(folder / "dense/model.safetensors"), {}
    for name, weight in dense.items():
        if weight.dim() != 2 or any(word in name for word in skip):
            tensors[name] = weight
            continue
        weight = weight.T if config.model_type == "gpt2" else weight
        if format == "fp8":
            packed, values = pack_fp8(weight)
        else:
            quantized = quantize(weight, zeros=True, act_order=format == "gptq")
            packed, values = pack(quantized, format), quantized.weight
        tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in packed.items()}
        weight.copy_(values)
    save_file({name: tensor.clone() for name, tensor in dense.items()}, folder / "dense/model.safetensors")
    write(folder, tensors, config.to_dict() | {"quantization_config": CONFIGS[format]})
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "dense")


def write(folder, tensors, config):
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(config))


def edit(folder, changes=(), **settings):
    """Replace some of a checkpoint's tensors, or remove them with None, and change its quantization_config."""
    tensors = {name: x.clone() for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    write(folder, {name: x for name, x in (tensors | dict(changes)).items() if x is not None}, config)


@torch.no_grad()
def assert_same_logits(model, expected, kind=None):
    assert_near(model(TOKENS.to(model.device)).logits.cpu(), expected(TOKENS).logits, kind)


@pytest.mark.parametrize("format", CONFIGS)
def test_a_meta_model_is_filled_and_generates(tmp_path, format):
    expected = save_quantized(qwen(), tmp_path, format)
    model = autotune.load_quantized(build(transformers.AutoConfig.from_pretrained(tmp_path)), tmp_path)
    assert_same_logits(model, expected)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **options), expected.generate(TOKENS, **options))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert isinstance(model.get_submodule(Q_PROJ).weight, autotune.QuantizedWeight)
    assert type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear


@pytest.mark.parametrize("format", ["awq", "fp8"])
def test_converting_the_model_leaves_the_packed_tensors_and_runs_our_kernels(tmp_path, format):
    expected = save_quantized(qwen(), tmp_path, format)
    model = autotune.load_quantized(build(qwen()), tmp_path)
    before = model.get_submodule(Q_PROJ).weight.dequantize()
    model.type(torch.float32).to(DEVICE, torch.float16)
    assert torch.equal(model.get_submodule(Q_PROJ).weight.dequantize().cpu(), before)
    dispatch.configure(use="kernels")
    with runs(predicted=6):
        assert_same_logits(model, expected, "tf32")
    assert model.to("meta").get_submodule(Q_PROJ).weight.device.type == "meta"


@pytest.mark.parametrize(
    ("config", "format"),
    [
        (transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=3), "fp8"),
        (transformers.Qwen3MoeConfig(**SIZES, **HEADS, num_experts=11, moe_intermediate_size=128), "fp8"),
        (transformers.GPT2Config(vocab_size=48, n_embd=64, n_layer=1, n_head=2), "gptq"),
        (transformers.Gemma3TextConfig(**SIZES, **HEADS, head_dim=32), "awq"),
    ],
    ids=lambda case: getattr(case, "model_type", case),
)
def test_renamed_experts_transposed_layers_and_scaled_embeddings(tmp_path, config, format):
    expected = save_quantized(config, tmp_path, format)
    assert_same_logits(autotune.load_quantized(build(config), tmp_path), expected)


def test_a_quantised_embedding_and_output_layer(tmp_path):
    config = qwen(tie_word_embeddings=False)
    expected = save_quantized(config, tmp_path, "compressed-tensors", skip=())
    assert_same_logits(autotune.load_quantized(build(config), tmp_path), expected)


def test_what_real_checkpoints_add_changes_nothing(tmp_path):
    expected = save_quantized(qwen(), tmp_path, "gptq")
    extras = "mlp.up_proj.bias", "self_attn.k_proj.k_scale", "self_attn.rotary_emb.inv_freq"
    tied = {"lm_head.weight": expected.lm_head.weight.detach().clone(), "mtp.norm.weight": torch.ones(1)}
    edit(tmp_path, {f"model.layers.0.{name}": torch.zeros(128) for name in extras} | tied)
    transformers.GenerationConfig(eos_token_id=[1, 2]).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "stale.safetensors"}}')
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    with pytest.warns(UserWarning, match="skipped mtp.norm") as caught, torch.device("meta"), torch.inference_mode():
        model = autotune.load_quantized(build(qwen()), str(tmp_path))
    assert_same_logits(model, expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == [1, 2]
    assert __file__ in [warning.filename for warning in caught]


def test_the_quantisers_own_file_adds_to_the_config_or_stands_for_it(tmp_path):
    expected = save_quantized(qwen(), tmp_path, "gptq_v2")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "checkpoint_format": "gptq_v2"}')
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq", "bits": 4}}')
    assert_same_logits(autotune.load_quantized(build(qwen()), tmp_path), expected)
    (tmp_path / "config.json").unlink()
    assert_same_logits(autotune.load_quantized(build(qwen()), tmp_path), expected)


@pytest.mark.parametrize("symmetric", [False, True], ids=["a zero point of 0", "mislabelled"])
def test_gptqmodel_stores_a_zero_point_of_0_by_borrowing_and_mislabels_some_files(tmp_path, symmetric):
    save_quantized(qwen(), tmp_path, "gptq")
    quantized = quantize(torch.randn(64, 64), zeros=not symmetric)
    quantized.zeros[2] *= symmetric
    tensors = pack(quantized, "gptq") | {"qzeros": words(quantized.zeros.T) - (0 if symmetric else 0x11111111)}
    edit(
        tmp_path,
        {f"{Q_PROJ}.{part}": x.contiguous() for part, x in tensors.items()},
        meta={"quantizer": ["gptqmodel:5"]},
    )
    model = autotune.load_quantized(build(qwen()), tmp_path)
    assert torch.equal(model.get_submodule(Q_PROJ).weight.dequantize(), quantized.weight)


@pytest.mark.parametrize(
    ("format", "changes", "settings", "message"),
    [
        ("gptq", {f"{Q_PROJ}.qzeros": None}, {}, f"{Q_PROJ}.qzeros is missing"),
        ("gptq", {f"{Q_PROJ}.g_idx": None}, {}, f"{Q_PROJ}.g_idx is missing"),
        ("gptq", {f"{Q_PROJ}.bias": None}, {}, f"has no {Q_PROJ}.bias"),
        ("gptq", {"model.norm.weight": None}, {}, "has no model.norm.weight"),
        ("gptq", {"model.norm.weight": torch.ones(3)}, {}, r"model.norm.weight is \[64\] in the model, but \[3\]"),
        ("gptq", {}, {"bits": 8}, "bits must be 4; got 8"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "checkpoint_format must be gptq or gptq_v2; got 'marlin'"),
        ("gptq", {}, {"quant_method": "bitsandbytes"}, "quant_method must be .*; got 'bitsandbytes'"),
        ("awq", {}, {"version": "gemv"}, "version must be gemm"),
        ("awq", {"model.layers.0.mlp.act_fn.scales": torch.ones(128)}, {}, "no place for .*act_fn.scales"),
        ("awq", {"model.layers.0.mlp.up_proj.bias": torch.ones(128)}, {}, "no place for .*up_proj.bias"),
        ("compressed-tensors", {f"{Q_PROJ}.weight_zero_point": None}, {}, "weight_zero_point is missing"),
        ("compressed-tensors", {}, {"transform_config": {"config_groups": 1}}, "transform_config must be"),
        ("fp8", {f"{Q_PROJ}.weight_scale_inv": None}, {}, f"{Q_PROJ}.weight_scale_inv is missing"),
        ("fp8", {}, {"weight_block_size": [64, 64]}, r"weight_block_size must be \[128, 128\]"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(tmp_path, format, changes, settings, message):
    save_quantized(qwen(), tmp_path, format)
    edit(tmp_path, changes, **settings)
    with pytest.raises(ValueError, match=message):
        autotune.load_quantized(build(qwen()), tmp_path)


def test_an_unquantised_model_a_cut_file_and_int4_experts_are_refused(tmp_path):
    config = transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=2)
    save_quantized(config, tmp_path, "awq")
    with pytest.raises(ValueError, match="gate_up_proj is int4, but experts can only be fp8"):
        autotune.load_quantized(build(config), tmp_path)
    with pytest.raises(ValueError, match="has no quantization_config"):
        autotune.load_quantized(build(config), tmp_path / "dense")
    shard = tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model-1\.safetensors is not a whole safetensors file"):
        autotune.load_quantized(build(config), tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"lists model-1\.safetensors, which is not there"):
        autotune.load_quantized(build(config), tmp_path)


@needs_gpu
def test_a_compiled_model_runs_in_cuda_graphs(tmp_path):
    expected = save_quantized(qwen(), tmp_path, "gptq")
    dispatch.configure(use="kernels")
    model = autotune.load_quantized(build(qwen(), torch.float16), tmp_path, device=DEVICE)
    compiled = torch.compile(
        lambda tokens: model(tokens, use_cache=False).logits, mode="reduce-overhead", fullgraph=True
    )
    with torch.no_grad():
        for _ in range(3):
            assert_near(compiled(TOKENS.to(DEVICE)).cpu(), expected(TOKENS).logits, "tf32")


def test_saving_the_model_is_refused_and_leaves_its_checkpoint_whole(tmp_path):
    expected = save_quantized(qwen(), tmp_path, "awq")
    model = autotune.load_quantized(build(qwen()), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match="cannot be saved"):
            each.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before
    assert_same_logits(autotune.load_quantized(build(qwen()), tmp_path), expected)
