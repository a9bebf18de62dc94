"""Embed sentences with all-MiniLM-L6-v2 and print how alike they are.

Usage: python examples/similarity.py [SENTENCE ...]
"""

import sys
import time
import zlib
from collections.abc import Callable

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import glassine
from glassine import ops
from glassine.dtypes import f32, i64
from glassine.ir import trace

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256  # tokens
SENTENCES = [
    "The cat sleeps on the warm windowsill.",
    "A kitten is napping in the sun by the window.",
    "Interest rates rose again this quarter.",
    "The central bank raised its rates once more.",
]

Feed = dict[str, np.ndarray]


def minilm(model_file: str, tokenizer_file: str) -> tuple[str, Callable[[list[str]], Feed]]:
    """Return the model and its tokenizer."""
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)

    def tokenize(sentences: list[str]) -> Feed:
        rows = tokenizer.encode_batch(sentences)
        return {
            "input_ids": np.array([row.ids for row in rows]),
            "attention_mask": np.array([row.attention_mask for row in rows]),
            "token_type_ids": np.array([row.type_ids for row in rows]),
        }

    return model_file, tokenize


def trigrams() -> tuple[glassine.Graph, Callable[[list[str]], Feed]]:
    """Build a small untrained model that gives each run of three letters a random vector."""
    random = np.random.default_rng(0)
    table, mixer = random.standard_normal((4096, 256), np.float32), random.standard_normal((256, 256), np.float32) / 16

    def embed(input_ids, attention_mask):
        return ops.Tanh(ops.Gather(table, input_ids) @ mixer) * ops.Unsqueeze(attention_mask, [2])

    def tokenize(sentences: list[str]) -> Feed:
        texts = [f" {sentence.lower()}  ".encode() for sentence in sentences]
        starts = np.arange(max(map(len, texts)) - 2)
        return {
            "input_ids": np.array([[zlib.crc32(text[i : i + 3]) % len(table) for i in starts] for text in texts]),
            "attention_mask": np.array([starts < len(text) - 2 for text in texts], np.float32),
        }

    return trace(embed, input_ids=i64["batch", "length"], attention_mask=f32["batch", "length"]), tokenize


def main(sentences: list[str]) -> None:
    print(f"Fetching {REPOSITORY} (90 MB, the first time only).", flush=True)
    try:
        files = [hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json")]
    except Exception as error:  # the errors of the hub's HTTP client share no base class
        print(f"The model hub is out of reach ({type(error).__name__}).")
        print("Running a small built-in model instead, which compares spelling and not meaning.")
        source, tokenize = trigrams()
    else:
        source, tokenize = minilm(*files)

    began = time.perf_counter()
    model = glassine.compile(source)
    compiling = time.perf_counter() - began

    feed = tokenize(sentences)
    model.run(feed)  # the first run also allocates
    began = time.perf_counter()
    (states,) = model.run(feed).values()
    running = time.perf_counter() - began

    vectors = (states * feed["attention_mask"][:, :, None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print("\n  " + "".join(f"{number:6}" for number in range(1, len(sentences) + 1)))
    for number, (sentence, row) in enumerate(zip(sentences, vectors @ vectors.T), 1):
        print(f"{number:2}" + "".join(f"{cosine:6.2f}" for cosine in row), "", sentence)
    print(f"\nCompiled in {compiling:.2f} s; embedded {len(sentences)} sentences in {running * 1e3:.1f} ms.")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
