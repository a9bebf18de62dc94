"""Architectures of transformers, from small configs with random weights, give eager's results."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch_support import assert_same, compiled, compiles, wholly_ours

import glassine
from glassine.pytorch import recording

LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 40}
TEXT = LAYERS | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
BOTH_HALVES = {
    "vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 40, "decoder_ffn_dim": 40, "pad_token_id": 0,
    "decoder_start_token_id": 1,
}  # fmt: skip
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}
WAVES = LAYERS | {
    "conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}  # fmt: skip


def tokens(batch=2, length=11):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def targets():
    return {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def pairs():
    return tokens() | targets()


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def waves():
    return {"input_values": torch.randn(2, 400)}


ARCHITECTURES = {
    "albert": (TEXT | {"embedding_size": 16}, tokens),
    "bert": (TEXT, tokens),
    "deberta-v2": (TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8}, tokens),
    "distilbert": (TEXT | {"hidden_dim": 40}, tokens),
    "electra": (TEXT | {"embedding_size": 16}, tokens),
    "modernbert": (TEXT | {"num_hidden_layers": 2, "local_attention": 4}, tokens),
    "mpnet": (TEXT, tokens),
    "roberta": (TEXT, tokens),
    "bloom": (TEXT, tokens),
    "falcon": (TEXT, tokens),
    "gemma2": (DECODER | {"sliding_window": 4}, tokens),
    "gpt2": (TEXT, tokens),
    "gpt_neox": (TEXT, tokens),
    "llama": (DECODER, tokens),
    "mistral": (DECODER | {"sliding_window": 4}, tokens),
    "opt": (TEXT | {"ffn_dim": 40, "word_embed_proj_dim": 32}, tokens),
    "phi": (TEXT, tokens),
    "qwen3": (DECODER, tokens),
    "bart": (BOTH_HALVES, pairs),
    "t5": ({"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 1, "num_heads": 4}, pairs),
    "beit": (PATCHES | {"use_relative_position_bias": True}, images),
    "clip_vision_model": (PATCHES, images),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 1.0}, images),
    "dinov2": (PATCHES | {"image_size": 48}, images),
    "mobilenet_v2": ({"depth_multiplier": 0.25, "initializer_range": 0.3}, images),
    "poolformer": ({"num_encoder_blocks": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, images),
    "regnet": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4}, images),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, images),
    "segformer": ({"num_encoder_blocks": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, images),
    "swin": ({"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}, images),
    "vit": (PATCHES, images),
    "hubert": (WAVES, waves),
    "wav2vec2": (WAVES, waves),
    "wavlm": (WAVES, waves),
    "whisper": (
        BOTH_HALVES | {"num_mel_bins": 8, "max_source_positions": 15},
        lambda: {"input_features": torch.randn(2, 8, 30)} | targets(),
    ),
}


def small(name, kind=transformers.AutoModel, **settings):
    module = kind.from_config(transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][0] | settings)).eval()
    for parameter in module.parameters():  # biases start as zeros and gains as ones, which would hide their loss
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return module


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_runs_wholly_on_glassine(name):
    module, inputs = small(name), ARCHITECTURES[name][1]()
    with wholly_ours(), recording() as runs:
        assert_same(compiled(module)(**inputs), module(**inputs))
    assert len(runs) == 1
    assert [step for step in runs[0].model.plan.walk() if step.kind == "numpy"] == []


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_one_compile_serves_every_batch_and_length(name):
    module = small(name)
    fast = compiled(module, dynamic=True)
    with wholly_ours(), compiles() as spy:
        for inputs in (tokens(3, 11), tokens(2, 37), tokens(5, 6)):
            assert_same(fast(**inputs), module(**inputs))
    assert spy.call_count == 1


def test_padding_can_be_skipped():
    module, inputs = small("bert"), tokens()
    found = compiled(module, options={"padding": "skip"})(**inputs).last_hidden_state
    assert_same(found, module(**inputs).last_hidden_state * inputs["attention_mask"][..., None])


def test_an_exported_transformer_takes_every_batch_and_length():
    module, sizes = small("bert"), {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    model = glassine.compile(torch.export.export(module, (), tokens(), dynamic_shapes=dict.fromkeys(tokens(), sizes)))
    for inputs in (tokens(1, 5), tokens(3, 37)):
        found = model.run({name: x.numpy() for name, x in inputs.items()})
        assert list(found) == ["last_hidden_state", "pooler_output"]
        assert_same(list(map(torch.tensor, found.values())), module(**inputs))


def test_a_new_process_opens_a_file_whose_results_are_a_class_of_transformers(tmp_path):
    torch.export.save(torch.export.export(small("vit"), (), images()), file := tmp_path / "vit.pt2")
    assert "pooler_output" in subprocess.check_output([sys.executable, "-m", "glassine", "run", file], text=True)


@pytest.mark.parametrize(
    ("name", "cache", "most"), [("gpt2", "dynamic", 3), ("llama", "dynamic", 3), ("llama", "static", 2)]
)
def test_generate_gives_eager_tokens_and_does_not_compile_for_each(name, cache, most):
    module = small(name, transformers.AutoModelForCausalLM, initializer_range=0.5, eos_token_id=None)
    settings = {"inputs": torch.randint(3, 99, (1, 6)), "max_new_tokens": 24, "cache_implementation": cache}
    expected = module.generate(**settings)
    module.forward = compiled(module.forward)
    with wholly_ours(), compiles() as spy, recording() as runs:
        assert module.generate(**settings).tolist() == expected.tolist()
    assert expected.unique().numel() > 10 and len(runs) == 24
    assert spy.call_count <= most
