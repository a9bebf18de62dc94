"""The long tail of operators: sequences, text, signals, detection, training and classical ML."""

from glassine.ops.tail import lookups  # noqa: F401  (a cached plan finds its operators by name)
from glassine.ops.tail.detection import MaxRoiPool, NonMaxSuppression, RoiAlign
from glassine.ops.tail.features import (
    ArrayFeatureExtractor,
    Binarizer,
    CastMap,
    CategoryMapper,
    DictVectorizer,
    FeatureVectorizer,
    Imputer,
    LabelEncoder,
    Normalizer,
    OneHotEncoder,
    Scaler,
    ZipMap,
)
from glassine.ops.tail.images import AffineGrid, GridSample, ImageDecoder
from glassine.ops.tail.linear_models import LinearClassifier, LinearRegressor, SVMClassifier, SVMRegressor
from glassine.ops.tail.sampling import (
    Bernoulli,
    Multinomial,
    RandomNormal,
    RandomNormalLike,
    RandomUniform,
    RandomUniformLike,
)
from glassine.ops.tail.sequences import (
    ConcatFromSequence,
    Optional,
    OptionalGetElement,
    OptionalHasElement,
    SequenceAt,
    SequenceConstruct,
    SequenceEmpty,
    SequenceErase,
    SequenceInsert,
    SequenceLength,
    SequenceMap,
    SplitToSequence,
)
from glassine.ops.tail.signal import DFT, STFT, BlackmanWindow, HammingWindow, HannWindow, MelWeightMatrix
from glassine.ops.tail.strings import (
    RegexFullMatch,
    StringConcat,
    StringNormalizer,
    StringSplit,
    TfIdfVectorizer,
    Tokenizer,
)
from glassine.ops.tail.training import Adagrad, Adam, Momentum, NegativeLogLikelihoodLoss, SoftmaxCrossEntropyLoss
from glassine.ops.tail.trees import TreeEnsemble, TreeEnsembleClassifier, TreeEnsembleRegressor

__all__ = [
    "DFT", "STFT", "Adagrad", "Adam", "AffineGrid", "ArrayFeatureExtractor", "Bernoulli", "Binarizer",
    "BlackmanWindow", "CastMap", "CategoryMapper", "ConcatFromSequence", "DictVectorizer", "FeatureVectorizer",
    "GridSample", "HammingWindow", "HannWindow", "ImageDecoder", "Imputer", "LabelEncoder", "LinearClassifier",
    "LinearRegressor", "MaxRoiPool", "MelWeightMatrix", "Momentum", "Multinomial", "NegativeLogLikelihoodLoss",
    "NonMaxSuppression", "Normalizer", "OneHotEncoder", "Optional", "OptionalGetElement", "OptionalHasElement",
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "RegexFullMatch", "RoiAlign",
    "SVMClassifier", "SVMRegressor", "Scaler", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase",
    "SequenceInsert", "SequenceLength", "SequenceMap", "SoftmaxCrossEntropyLoss", "SplitToSequence", "StringConcat",
    "StringNormalizer", "StringSplit", "TfIdfVectorizer", "Tokenizer", "TreeEnsemble", "TreeEnsembleClassifier",
    "TreeEnsembleRegressor", "ZipMap",
]  # fmt: skip
