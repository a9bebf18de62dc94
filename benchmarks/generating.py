"""Generate with optimum, unchanged, and time what it spends inside the runtime. It knows nothing of glassine.

Usage: python -m benchmarks.generating export REPOSITORY TASK FOLDER
       python -m benchmarks.generating quantize SOURCE FOLDER
       python -m benchmarks.generating serve FOLDER PROMPT TOKENS THREADS

`serve` generates once for each line that it reads, and answers with a line of JSON.
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

_UNMERGED = "decoder_model.onnx", "decoder_with_past_model.onnx"
_POSITIONS = 16
"""Of the prompt, whose logits are compared. In int8, ONNX Runtime's own settings move the error of one threefold."""
_TEXT = """The ferry left the harbour a little after six, when the fog had begun to lift. Among the passengers was a
surveyor who had been sent to measure the northern island, which no one had mapped for ninety years. """


def export(repository: str, task: str, folder: str) -> None:
    """Export a model with its cache. Of an encoder-decoder, keep the merged decoder, which optimum prefers."""
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task=task, library_name="transformers", do_validation=False)
    for name in _UNMERGED:
        Path(folder, name).unlink(missing_ok=True)


def quantize(source: str, folder: str) -> None:
    """Apply optimum's dynamic int8 quantisation to each file of an export."""
    from optimum.onnxruntime import ORTQuantizer
    from optimum.onnxruntime.configuration import AutoQuantizationConfig

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.onnx*"))
    config = AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=False)
    for file in Path(source).glob("*.onnx"):
        ORTQuantizer.from_pretrained(source, file_name=file.name).quantize(config, folder, file_suffix="")


def serve(folder: str, prompt: str, tokens: str, threads: str) -> None:
    """Decode greedily. Answer with the seconds inside `InferenceSession.run`, the tokens, and at first the logits."""
    import onnxruntime
    import torch

    torch.set_num_threads(1)  # its idle threads would spin on the runtime's cores
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(threads), 3
    model, inputs = _load(folder, int(prompt), options)
    run, durations = onnxruntime.InferenceSession.run, []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        outputs = run(*arguments, **keywords)
        durations.append(time.perf_counter() - began)
        if not logits and outputs[1:]:
            logits.append(outputs[0][0, -_POSITIONS:].tolist())
        return outputs

    logits: list[Any] = []
    onnxruntime.InferenceSession.run = timed
    engine = onnxruntime.InferenceSession.__module__.partition(".")[0]
    for turn, _ in enumerate(sys.stdin):
        durations.clear()
        made = model.generate(**inputs, do_sample=False, min_new_tokens=int(tokens), max_new_tokens=int(tokens))
        answer = {"engine": engine, "seconds": sum(durations), "tokens": made[0].tolist()}
        print(json.dumps(answer if turn else answer | {"logits": logits}), flush=True)


def _load(folder: str, prompt: int, options: Any) -> tuple[Any, dict[str, Any]]:
    """Return the model, and a prompt of so many tokens, or for a speech model 30 seconds of seeded sound."""
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor, AutoTokenizer

    if Path(folder, "encoder_model.onnx").exists():
        sound = np.random.default_rng(0).normal(0, 0.1, 30 * 16_000).astype(np.float32)
        features = AutoFeatureExtractor.from_pretrained(folder)(sound, sampling_rate=16_000, return_tensors="pt")
        model = ORTModelForSpeechSeq2Seq.from_pretrained(folder, session_options=options, use_merged=True)
        return model, {**features, "language": "en", "task": "transcribe", "force_unique_generate_call": True}
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder)(" ".join(_TEXT.split() * 20))["input_ids"][:prompt]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return ORTModelForCausalLM.from_pretrained(folder, session_options=options), inputs


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
