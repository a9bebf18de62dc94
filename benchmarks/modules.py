"""Hub models as PyTorch modules, run inside an engine's process: eagerly, or through a backend of `torch.compile`."""

import time
import warnings

import torch
import torch._inductor.config
import transformers

from benchmarks.engines import Feed, Outputs, Session
from benchmarks.export import RECIPES, TYPED_TOKENS, Positional, Recipe
from benchmarks.probe import Probe

_RECIPES = RECIPES | {"minilm": Recipe("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", TYPED_TOKENS)}


def sample(name: str) -> Feed:
    """One seeded input: 128 tokens, an image of 224 by 224, 30 s of spectrogram or 2 s of sound."""
    torch.manual_seed(0)
    samples = {
        "input_ids": torch.randint(1000, 20000, (1, 128)),
        "attention_mask": torch.ones(1, 128, dtype=torch.int64),
        "token_type_ids": torch.zeros(1, 128, dtype=torch.int64),
        "pixel_values": torch.randn(1, 3, 224, 224),
        "input_features": torch.randn(1, 80, 3000),
        "input_values": torch.randn(1, 32000),
    }
    return {key: samples[key].numpy() for key in _RECIPES[name].inputs}


def start(probe: Probe, name: str, feed: Feed) -> tuple[float, Outputs]:
    """Load the model that later calls run. Gives the seconds from the loaded module to its first result, and that."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", "glassine leaves to PyTorch")
    torch.set_num_threads(probe.engine.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)  # for the weights that a checkpoint lacks
    module, backend = Positional(_RECIPES[name]).eval(), probe.engine.library
    torch._inductor.config.freezing = backend == "inductor"  # Dynamo reads it too, so `options` is not enough

    began = time.perf_counter()
    call = module if backend == "eager" else torch.compile(module, backend=backend)
    probe.session = Session(lambda feed: [y.numpy() for y in call(*map(torch.from_numpy, feed.values()))], module)
    results = probe.session.run(feed)
    return time.perf_counter() - began, results
