"""An embedding service whose workers share one copy of the weights.

Usage: python examples/serve.py [--workers 2] [--port 8000]
       curl localhost:8000/embed --json '{"texts": ["The cat sleeps."]}'

The parent compiles the model once, which puts it in glassine's disk cache. Each worker then maps that file, so the
system keeps one copy of the packed weights for all of them, and a worker starts without compiling.
"""

import argparse
import os
from pathlib import Path
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

import glassine

LONGEST = 256  # tokens
SECONDS = 30  # for one request's run


class Request(BaseModel):
    texts: Annotated[list[Annotated[str, Field(max_length=20_000)]], Field(min_length=1, max_length=64)]


class Reply(BaseModel):
    embeddings: list[list[float]]


def compile_model() -> glassine.Model:
    """The options are part of the cache's key, so the parent and the workers both come through here."""
    return glassine.compile(os.environ["SERVE_MODEL"], threads=int(os.environ["SERVE_THREADS"]))


def create_app() -> FastAPI:
    """Runs in each worker."""
    model, app = compile_model(), FastAPI(title="Embeddings")
    tokenizer = Tokenizer.from_file(os.environ["SERVE_TOKENIZER"])
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)

    # Not `async`: FastAPI calls it on a thread, and a run releases the GIL, so the server goes on answering.
    @app.post("/embed")
    def embed(request: Request) -> Reply:
        rows = tokenizer.encode_batch(request.texts)
        columns = {
            "input_ids": np.array([row.ids for row in rows], np.int64),
            "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
            "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
        }
        try:
            states, *_ = model.run({x.name: columns[x.name] for x in model.inputs}, timeout=SECONDS).values()
        except TimeoutError as error:
            raise HTTPException(503, str(error)) from error
        sums = (states * columns["attention_mask"][:, :, np.newaxis]).sum(axis=1)
        return Reply(embeddings=(sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)).tolist())

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    parser.add_argument("--tokenizer", help="a tokenizer.json (default: MiniLM's)")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()

    os.environ["SERVE_MODEL"], os.environ["SERVE_THREADS"] = options.model, str(options.threads)
    os.environ["SERVE_TOKENIZER"] = options.tokenizer or hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    compile_model()
    here = Path(__file__)
    uvicorn.run(
        f"{here.stem}:create_app", factory=True, app_dir=str(here.parent), port=options.port, workers=options.workers
    )


if __name__ == "__main__":
    main()
