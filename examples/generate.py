"""Answer a question with SmolLM2-135M-Instruct in 4 bits, token by token.

Usage: python examples/generate.py FOLDER [QUESTION]

Make the folder once, with the model builder of onnxruntime-genai (it needs torch, transformers and onnx-ir):

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu \\
        --extra_options hf_token=false -o FOLDER
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import glassine

QUESTION = "Why is the sky blue?"
MOST_TOKENS = 200
END = "<|im_end|>"


def generate(stream: glassine.Stream, prompt: list[int]) -> Iterator[int]:
    """Yield the likeliest next token, for ever. The stream keeps the keys and values of all that came before."""
    new, length = prompt, len(prompt)
    while True:
        outputs = stream.run({"input_ids": np.array([new]), "attention_mask": np.ones((1, length), np.int64)})
        new, length = [int(outputs["logits"][0, -1].argmax())], length + 1
        yield new[0]


def main(folder: Path, question: str) -> None:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    tokenizer, decoder = Tokenizer.from_file(str(folder / "tokenizer.json")), DecodeStream(skip_special_tokens=True)
    stream = glassine.Stream(folder / "model.onnx", carry={"present.*": "past_key_values.*"})
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n").ids

    moments = [time.perf_counter()]
    for token in generate(stream, prompt):
        moments.append(time.perf_counter())
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
        if token == tokenizer.token_to_id(END) or len(moments) > MOST_TOKENS:
            break
    first, *others = np.diff(moments)
    print(f"\n\nRead {len(prompt)} tokens in {first * 1e3:.0f} ms.")
    if others:
        print(f"Wrote {len(others)} more at {len(others) / sum(others):.0f} a second.")


if __name__ == "__main__":
    if len(sys.argv) < 2 or not all(Path(sys.argv[1], name).is_file() for name in ("model.onnx", "tokenizer.json")):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), " ".join(sys.argv[2:]) or QUESTION)
