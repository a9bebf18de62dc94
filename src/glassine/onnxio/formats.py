"""Files that are not binary ONNX: convert its text forms, and say what anything else is."""

from __future__ import annotations

import codecs
import re
import warnings
from typing import Any

from glassine.errors import ModelError
from glassine.onnxio.wire import MAX_NESTING, Malformed, Truncated

_EXPORT = "load it in its framework and export it to ONNX, for example with torch.onnx.export"
_UNPACK = "unpack it and pass the .onnx file"

# Each pattern is matched at the start of the file, and the first that fits wins.
_STRANGERS = {
    rb"\s*\Z": "it is empty; the download or export that wrote it failed, so repeat that",
    rb"version https://git-lfs": 'it is a Git LFS pointer, not the model; run "git lfs pull" in its repository',
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml[^>]*>\s*<(!doctype|html|error)|!--)": (
        'it is an HTML page, not a model; download the raw file (on the hub, the link with "resolve", not "blob")'
    ),
    rb"\s*<(\?xml|net )": "it is XML, perhaps an OpenVINO model; pass the ONNX file that it was made from",
    rb"PK\x03\x04.{0,200}(data\.pkl|/\.?data/|/version|/byteorder)": (
        f'it is a PyTorch file, not ONNX; {_EXPORT}; if torch.export.save wrote it, name a local file "*.pt2"'
    ),
    rb"PK\x03\x04.{0,200}\.npy": "it is a NumPy archive, which holds arrays and no model",
    rb"PK\x03\x04": f"it is a zip archive, perhaps a PyTorch or Keras model; {_UNPACK}, or {_EXPORT}",
    rb"\x80[\x02-\x05]": f"it is a Python pickle, such as a PyTorch checkpoint, not ONNX; {_EXPORT}",
    rb'.{4}\0{4}\{\s*["}]': f"it is a safetensors file, which holds weights but no graph; {_EXPORT}",
    rb"\x89GLSN": (
        'it is a built model, which holds no graph and runs only from a local file named "*.glassine"; '
        "for anything else, use the model that it was built from"
    ),
    rb"GGUF": "it is a GGUF file, which is for llama.cpp; look for an ONNX export of the same model",
    rb".{4}TFL3": "it is a TFLite model, not ONNX; convert it, for example with tf2onnx",
    rb".{4}ORTM": "it is in ONNX Runtime's own .ort format; pass the .onnx file that it was made from",
    rb"\x89HDF": "it is an HDF5 file, such as a Keras model, not ONNX; convert it, for example with tf2onnx",
    rb"\x93NUMPY": "it is a NumPy array, not a model",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": f"it is a compressed file or an archive; {_UNPACK}",
}
_TEXT_FORMS = {
    rb'\s*\{.*"(ir_version|irVersion|graph)"\s*:': "json",
    rb"(\s|#[^\n]*\n)*(ir_version|producer_name|opset_import|graph)\s*[:{]": "textproto",
    rb'(\s|#[^\n]*\n)*(<\s*\w+\s*:|[\w"][^\n(\0]*\([^\0]*=>)': "onnxtxt",
}


def convert_or_explain(data: Any, failure: Malformed) -> bytes:
    """Return the binary form of `data`, which did not parse as binary ONNX, or raise an error that says what it is."""
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # as PowerShell redirects text
        data = data[:].decode("utf-16", "replace").encode()
    head = data[:4096]
    for pattern, explanation in _STRANGERS.items():
        if re.match(pattern, head, re.DOTALL):
            raise ModelError(explanation) from None
    for pattern, form in _TEXT_FORMS.items():
        if re.match(pattern, head.removeprefix(b"\xef\xbb\xbf"), re.DOTALL):
            return _convert(data[:], form)
    if re.match(rb'\s*[{\[]\s*"', head):
        raise ModelError("it is JSON, perhaps a model's configuration; pass the .onnx file") from None
    if not re.match(rb"\x08([\x01-\x3f]|\Z)", head):  # every exporter writes the IR version first
        raise ModelError(f"it is not an ONNX model: it starts with {head[:16]!r}, and {failure}") from None
    state = "truncated" if isinstance(failure, Truncated) else "damaged or truncated"
    raise ModelError(f"it is {state}: {failure}; download or export it again") from None


def _convert(text: bytes, form: str) -> bytes:
    _check_depth(text)
    import onnx

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the syntax is experimental
            return onnx.load_model_from_string(text.removeprefix(b"\xef\xbb\xbf"), form).SerializeToString()
    except Exception as error:  # three parsers, each with errors of its own
        raise ModelError(f"it looks like ONNX as text, but does not parse: {str(error)[:500]}") from None


def _check_depth(text: bytes) -> None:
    """ONNX's parser recurses without a limit, in native code."""
    depth = 0
    for token in re.finditer(rb'"(?:[^"\\]|\\.)*+"?|#[^\n]*|([({])|([)}])', text, re.DOTALL):
        depth = max(0, depth + bool(token[1]) - bool(token[2]))
        if depth > 4 * MAX_NESTING:
            raise ModelError(f"it nests more than {MAX_NESTING} levels deep")
