"""Export the models that the programs load: tiny ones with seeded weights, or small pretrained ones."""

import string
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from optimum.exporters.onnx import main_export

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
WORDS += [f"##{letter}" for letter in string.ascii_lowercase]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2, **TOKENS}
BERT = transformers.BertConfig(intermediate_size=48, num_labels=3, **LAYERS)
LLAMA = transformers.LlamaConfig(intermediate_size=48, num_key_value_heads=2, **LAYERS)
T5 = transformers.T5Config(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0, **TOKENS)

TASKS = {
    "encoder": "feature-extraction",
    "classifier": "text-classification",
    "decoder": "text-generation-with-past",
    "rotary_decoder": "text-generation-with-past",
    "translator": "text2text-generation-with-past",
}
TINY = {
    "encoder": (transformers.AutoModel, BERT),
    "classifier": (transformers.AutoModelForSequenceClassification, BERT),
    "decoder": (transformers.AutoModelForCausalLM, transformers.GPT2Config(**LAYERS)),
    "rotary_decoder": (transformers.AutoModelForCausalLM, LLAMA),
    "translator": (transformers.AutoModelForSeq2SeqLM, T5),
}
PRETRAINED = {
    "encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "classifier": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "decoder": "distilbert/distilgpt2",
    "translator": "google-t5/t5-small",
}


def save_tiny(name, folder):
    """Save a model with seeded weights, and a tokenizer that spells words letter by letter."""
    torch.manual_seed(0)
    kind, config = TINY[name]
    kind.from_config(config).save_pretrained(folder)
    (vocabulary := Path(folder, "vocab.txt")).write_text("\n".join(WORDS))
    transformers.BertTokenizerFast(str(vocabulary), model_max_length=128).save_pretrained(folder)
    return folder


def export(root, is_pretrained):
    """Export each model that is not yet in `root` to a folder of its name."""
    for name, task in TASKS.items():
        if not (root / name).exists():
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                source = PRETRAINED[name] if is_pretrained and name in PRETRAINED else save_tiny(name, scratch)
                exported = Path(scratch, "onnx")
                main_export(source, exported, task=task, library_name="transformers", do_validation=False)
                exported.rename(root / name)


if __name__ == "__main__":
    export(Path(sys.argv[1]), sys.argv[2] == "pretrained")
