"""Exports hub models with `torch.onnx.export`: `python -m benchmarks.export RECIPE dynamo|torchscript FILE`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers


@dataclass(frozen=True)
class Input:
    """An example tensor, and the names of the axes that stay symbolic."""

    example: torch.Tensor
    symbolic: Mapping[int, str]


@dataclass(frozen=True)
class Recipe:
    """Which model to load, what to feed it and which of its results to keep."""

    repository: str
    architecture: str
    inputs: Mapping[str, Input]
    outputs: tuple[str, ...] = ("last_hidden_state",)
    submodule: str = ""
    keywords: Mapping[str, Any] = field(default_factory=dict)


def text(*names: str) -> dict[str, Input]:
    """Token inputs. The mask has padding, or tracing would take the shortcut that ignores it."""
    inputs = {name: Input(torch.ones(2, 24, dtype=torch.int64), {0: "batch", 1: "length"}) for name in names}
    inputs["attention_mask"].example[1, 20:] = 0
    return inputs


def image(*, any_size: bool = False) -> dict[str, Input]:
    """A batch of RGB images."""
    symbolic = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    return {"pixel_values": Input(torch.zeros(2, 3, 224, 224), symbolic)}


TOKENS = text("input_ids", "attention_mask")
TYPED_TOKENS = text("input_ids", "attention_mask", "token_type_ids")
SPECTROGRAM = {"input_features": Input(torch.zeros(2, 80, 3000), {0: "batch"})}
WAVEFORM = {"input_values": Input(torch.zeros(2, 16000), {0: "batch", 1: "samples"})}
CLASSIFIER = "AutoModelForImageClassification"
LOGITS = ("logits",)

RECIPES = {
    "resnet50": Recipe("microsoft/resnet-50", CLASSIFIER, image(), LOGITS),
    "resnet50-any-size": Recipe("microsoft/resnet-50", CLASSIFIER, image(any_size=True), LOGITS),
    "bert": Recipe("google-bert/bert-base-uncased", "AutoModel", TYPED_TOKENS, ("last_hidden_state", "pooler_output")),
    "vit": Recipe("google/vit-base-patch16-224", CLASSIFIER, image(), LOGITS),
    "whisper-enc": Recipe("openai/whisper-tiny", "AutoModel", SPECTROGRAM, submodule="encoder"),
    "distilgpt2": Recipe(
        "distilbert/distilgpt2", "AutoModelForCausalLM", TOKENS, LOGITS, keywords={"use_cache": False}
    ),
    "t5-enc": Recipe("google-t5/t5-small", "T5EncoderModel", TOKENS),
    "mpnet": Recipe("sentence-transformers/all-mpnet-base-v2", "AutoModel", TOKENS),
    "dinov2": Recipe("facebook/dinov2-small", "AutoModel", image()),
    "wav2vec2": Recipe("facebook/wav2vec2-base-960h", "AutoModelForCTC", WAVEFORM, LOGITS),
    "reranker": Recipe(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", TYPED_TOKENS, LOGITS
    ),
    "distilbert": Recipe(
        "distilbert/distilbert-base-cased-distilled-squad",
        "AutoModelForQuestionAnswering",
        TOKENS,
        ("start_logits", "end_logits"),
    ),
}


class Positional(torch.nn.Module):
    """A recipe's model with tensors in and a tuple of tensors out, as both exporters want it."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        whole = getattr(transformers, recipe.architecture).from_pretrained(recipe.repository)
        self.model = whole.get_submodule(recipe.submodule)
        self.recipe = recipe

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run the model on the recipe's inputs, in order."""
        results = self.model(**dict(zip(self.recipe.inputs, tensors)), **self.recipe.keywords)
        return tuple(getattr(results, name) for name in self.recipe.outputs)


def export(recipe: Recipe, target: str, *, dynamo: bool) -> None:
    """Write the model to `target` as one file."""
    axes = {name: dict(given.symbolic) for name, given in recipe.inputs.items()}
    options: dict[str, Any]
    if dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17}
    examples = tuple(given.example for given in recipe.inputs.values())
    names: dict[str, Any] = {"input_names": list(recipe.inputs), "output_names": list(recipe.outputs)}
    with torch.no_grad():
        torch.onnx.export(Positional(recipe).eval(), examples, target, dynamo=dynamo, **names, **options)


if __name__ == "__main__":
    name, exporter, file = sys.argv[1:]
    export(RECIPES[name], file, dynamo=exporter == "dynamo")
