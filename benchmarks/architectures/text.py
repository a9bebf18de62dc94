"""Models of text."""

from torch import Tensor, nn

from benchmarks.architectures.layers import Library
from benchmarks.feeds import VOCABULARY


def _model(family: str, layers: int = 2, **settings: object) -> nn.Module:
    return Library(f"{family}Model", vocab_size=VOCABULARY, num_hidden_layers=layers, pad_token_id=0, **settings)


def deberta() -> nn.Module:
    """DeBERTaV3-xsmall, with disentangled attention."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "position_buckets": 256}
    positions = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
    return _model("DebertaV2", share_att_key=True, norm_rel_ebd="layer_norm", **sizes, **positions)


def modernbert() -> nn.Module:
    """ModernBERT-base: one global layer and one with a sliding window."""
    return _model("ModernBert", bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2)


def qwen3() -> nn.Module:
    """Qwen3-0.6B as an embedder, with no cache."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    return _model("Qwen3", use_cache=False, **sizes)


def mobilebert() -> nn.Module:
    """MobileBERT."""
    return _model("MobileBert", 3)


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.out = nn.Embedding(VOCABULARY, 300), nn.Linear(512, 17)
        self.recurrent = nn.LSTM(300, 256, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.out(self.recurrent(self.embedding(ids))[0]).log_softmax(-1)


def bilstm() -> nn.Module:
    """A bidirectional LSTM that tags words."""
    return _Tagger()


ARCHITECTURES = (deberta, modernbert, qwen3, mobilebert, bilstm)
