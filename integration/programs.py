"""Programs on optimum and sentence-transformers. They know nothing of glassine.

`python programs.py MODELS RESULTS` runs them all on the models in one folder, and saves their results in another.
"""

import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
from optimum import onnxruntime as optimum
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

TEXTS = ["translate English to German: The house is small", "A cat sat", "Rain fell on the old stone bridge"]


def tokenize(folder, texts, side="right", **options):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt", **options)


def forward(kind, name, models, **options):
    """Run batches of three sizes through one model."""
    model = kind.from_pretrained(models / name, **options)
    batches = (TEXTS, TEXTS[1:2], TEXTS[1:])
    return [model(**tokenize(models / name, texts))[0].numpy().copy() for texts in batches]


def generate(kind, name, models, **options):
    """Decode a padded batch greedily, then one text with beams, which reorder the cache."""
    model = kind.from_pretrained(models / name, **options)
    side, results = "right" if model.config.is_encoder_decoder else "left", []
    for texts, beams in ((TEXTS, 1), (TEXTS[:1], 2)):
        made = model.generate(
            **tokenize(models / name, texts, side, return_token_type_ids=False),
            num_beams=beams,
            do_sample=False,
            min_new_tokens=8,
            max_new_tokens=8,
            use_cache=options.get("use_cache", True),
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        results += [made.sequences.numpy(), np.stack(made.logits)]
    return results


def embed(models):
    return [SentenceTransformer(str(models / "encoder"), backend="onnx").encode(TEXTS, batch_size=2)]


def rerank(models):
    return [CrossEncoder(str(models / "classifier"), backend="onnx").predict([(TEXTS[0], text) for text in TEXTS])]


translate = partial(generate, optimum.ORTModelForSeq2SeqLM, "translator")
ON_OPTIMUM = {
    "features": partial(forward, optimum.ORTModelForFeatureExtraction, "encoder"),
    "classification": partial(forward, optimum.ORTModelForSequenceClassification, "classifier"),
    "causal": partial(generate, optimum.ORTModelForCausalLM, "decoder"),
    "causal_rotary": partial(generate, optimum.ORTModelForCausalLM, "rotary_decoder"),
    "seq2seq_merged": partial(translate, use_merged=True),
    "seq2seq_split": partial(translate, use_merged=False),
    "seq2seq_uncached": partial(translate, use_merged=False, use_cache=False),
}
PROGRAMS = {
    **{name: partial(program, use_io_binding=False) for name, program in ON_OPTIMUM.items()},
    **{f"{name}_bound": partial(program, use_io_binding=True) for name, program in ON_OPTIMUM.items()},
    "sentence_embeddings": embed,
    "sentence_reranking": rerank,
}

if __name__ == "__main__":
    models, results = map(Path, sys.argv[1:])
    for name, program in PROGRAMS.items():
        try:
            np.savez(results / f"{name}.npz", *program(models))
        except Exception:
            (results / f"{name}.txt").write_text(traceback.format_exc())
