"""Features of documents: ridge regressions of the target on their terms, and their main topics.

A term is a word, a character n-gram of a word, or a pair of adjacent words. The vocabulary has only
terms that `MIN_LABEL_COUNT` training rows have, so it reveals no rare word.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.core.parallel import split_into_blocks
from evenband.core.randomness import create_generator
from evenband.features.effects import Supervision
from evenband.features.redaction import MIN_LABEL_COUNT
from evenband.features.words import split_words

_MAX_WORD_COUNT, _MAX_WORD_LENGTH, _NGRAM_LENGTHS = 400, 30, (3, 4)
_MAX_TERM_COUNT, _MAX_TRAINING_TOKENS, _BLOCK_SIZE = 20_000, 4_000_000, 10_000
_PENALTY, _MAX_ITERATIONS = 0.3, 40
_TOPIC_COUNT = 4
# A regression is a feature only if its out-of-fold correlation has at least this z-score.
_MIN_Z_SCORE = 3.0
# If the other columns leave more of the variance than this, the two locations are nearly equal.
_MAX_RESIDUAL_SHARE = 0.9
# Rounding stops a stored row's features from being solved for its words.
_DECIMALS = 3


@dataclass(frozen=True)
class TextModel:
    """A linear map from a document's TF-IDF vector to its features.

    `weights` has a row for each of `terms`: its squared inverse document frequency, then its
    contribution to each feature.
    """

    terms: tuple[str, ...]
    weights: Floats

    @classmethod
    def fit(
        cls, documents: Sequence[str], codes: Ints, supervision: Supervision
    ) -> tuple[Self, Floats] | None:
        """Return the model and each row's out-of-fold features, or None if no term is informative.

        Row i has the text `documents[codes[i]]`.
        """
        generator = create_generator(supervision.seed, "text")
        token_count = 2 * np.mean([min(len(text) / 5, _MAX_WORD_COUNT) for text in documents])
        row_limit = int(_MAX_TRAINING_TOKENS / max(token_count, 20))
        rows = np.sort(generator.permutation(len(codes))[:row_limit])
        sampled, sample_codes = np.unique(codes[rows], return_inverse=True)
        terms, idf, matrix = _build_matrix([documents[i] for i in sampled], sample_codes)
        if not terms:
            return None
        folds = supervision.folds[rows]
        scores, residuals = supervision.normal_scores[rows], supervision.residuals[rows]
        # The location given the other columns, then its error's size, then the marginal location.
        location = _fit_ridge(matrix, residuals, folds)
        errors = residuals if location is None else residuals - residuals.std() * location[1]
        regressions = [location, _fit_ridge(matrix, np.sqrt(np.abs(errors - errors.mean())), folds)]
        if residuals.var() < _MAX_RESIDUAL_SHARE * scores.var():
            regressions.append(_fit_ridge(matrix, scores, folds))
        if not (fitted := [regression for regression in regressions if regression is not None]):
            return None
        coefficients, out_of_fold = map(np.column_stack, zip(*fitted, strict=True))
        coefficients = np.column_stack([coefficients, _find_topics(matrix, generator)])
        weights = np.column_stack([idf**2, idf[:, None] * coefficients])
        model = cls(terms, weights.astype(np.float32))
        features = np.empty((len(codes), model.feature_count))
        features[rows] = matrix.multiply(coefficients)
        features[rows, : len(fitted)] = out_of_fold
        # No regression has seen the rows outside the sample.
        others = np.setdiff1d(np.arange(len(codes)), rows, assume_unique=True)
        remaining, remaining_codes = np.unique(codes[others], return_inverse=True)
        features[others] = model.transform([documents[i] for i in remaining])[remaining_codes]
        return model, features.round(_DECIMALS)

    @property
    def feature_count(self) -> int:
        """The number of features."""
        return self.weights.shape[1] - 1

    def transform(self, documents: Sequence[str]) -> Floats:
        """Return the features of normalised documents, with the shape (documents, features)."""
        features = np.empty((len(documents), self.feature_count))
        for block in split_into_blocks(len(documents), _BLOCK_SIZE) if documents else []:
            tokens, token_codes, token_counts = _tokenise(documents[block])
            term_codes, term_counts = _look_up_terms(tokens, self._indices)
            by_token = _sum_segments(self.weights[term_codes], term_counts)
            sums = _sum_segments(by_token[token_codes], token_counts)
            features[block] = sums[:, 1:] / np.sqrt(sums[:, :1] + 1)
        return features.round(_DECIMALS)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {term: i for i, term in enumerate(self.terms)}


@dataclass(frozen=True)
class _TermMatrix:
    """The rows' TF-IDF matrix, as the product of two sparse factors that have far fewer entries."""

    row_tokens: Any
    token_terms: Any

    def multiply(self, coefficients: Floats) -> Floats:
        return self.row_tokens @ (self.token_terms @ coefficients)

    def multiply_transposed(self, values: Floats) -> Floats:
        return self.token_terms.T @ (self.row_tokens.T @ values)


def _tokenise(documents: Sequence[str]) -> tuple[list[str], Ints, Ints]:
    """Return the distinct tokens, all documents' token codes in order, and each one's count.

    A token is a word or a pair of adjacent words. It counts once in a document.
    """
    by_document = []
    for text in documents:
        words = split_words(text)[:_MAX_WORD_COUNT]
        by_document.append(dict.fromkeys([*words, *map(" ".join, pairwise(words))]))
    counts = np.fromiter(map(len, by_document), np.intp, len(by_document))
    codes, tokens = pd.factorize(np.fromiter(chain.from_iterable(by_document), object))
    return tokens.tolist(), codes, counts


def _list_terms(token: str) -> Sequence[str]:
    if " " in token:
        return (token,)
    word = f"<{token[:_MAX_WORD_LENGTH]}>"
    return [
        word,
        *(
            word[i : i + n]
            for n in _NGRAM_LENGTHS
            if n < len(word)
            for i in range(len(word) - n + 1)
        ),
    ]


def _look_up_terms(tokens: Sequence[str], indices: Mapping[str, int]) -> tuple[Ints, Ints]:
    """Return the indices of all tokens' known terms in order, and each token's count of them."""
    matches = [
        [indices[term] for term in _list_terms(token) if term in indices] for token in tokens
    ]
    counts = np.fromiter(map(len, matches), np.intp, len(matches))
    return np.fromiter(chain.from_iterable(matches), np.intp), counts


def _sum_segments(values: Floats, counts: Ints) -> Floats:
    """Return the sum of each run of `counts[i]` rows. It does not depend on the other runs."""
    sums, is_filled = np.zeros((len(counts), values.shape[1])), counts > 0
    starts = (counts.cumsum() - counts)[is_filled]
    sums[is_filled] = np.add.reduceat(values, starts, dtype=np.float64)
    return sums


def _build_matrix(
    documents: Sequence[str], codes: Ints
) -> tuple[tuple[str, ...], Floats, _TermMatrix]:
    """Return the vocabulary, its inverse document frequencies, and the rows' TF-IDF matrix."""
    from scipy import sparse

    def build_sparse(indices: Ints, counts: Ints, width: int) -> Any:
        entries = np.ones(len(indices)), indices, np.r_[0, counts.cumsum()]
        return sparse.csr_array(entries, (len(counts), width))

    tokens, token_codes, token_counts = _tokenise(documents)
    document_tokens = build_sparse(token_codes, token_counts, len(tokens))
    repeats = np.bincount(codes).astype(float)
    # A pair of words has no other term, so a rare one is of no use.
    is_word = np.array([" " not in token for token in tokens], bool)
    retained = np.flatnonzero(is_word | (repeats @ document_tokens >= MIN_LABEL_COUNT))
    document_tokens = document_tokens[:, retained]

    by_token = [_list_terms(tokens[i]) for i in retained.tolist()]
    term_codes, terms = pd.factorize(np.fromiter(chain.from_iterable(by_token), object))
    token_terms = build_sparse(term_codes, np.fromiter(map(len, by_token), np.intp), len(terms))
    row_counts = np.zeros(len(terms))
    for block in split_into_blocks(len(documents), _BLOCK_SIZE):
        occurrences = document_tokens[block] @ token_terms
        occurrences.data[:] = 1
        row_counts += repeats[block] @ occurrences
    common = np.argsort(-row_counts, kind="stable")[:_MAX_TERM_COUNT]
    common = common[row_counts[common] >= MIN_LABEL_COUNT]
    # In the order of first use, the terms would spell out the first documents.
    common = common[np.argsort(terms[common])]

    idf = 1 + np.log(len(codes) / row_counts[common])
    token_terms = token_terms[:, common]
    norms = np.sqrt(document_tokens @ (token_terms @ idf**2) + 1)
    row_tokens = (sparse.diags_array(1 / norms) @ document_tokens)[codes]
    matrix = _TermMatrix(row_tokens, token_terms @ sparse.diags_array(idf))
    return tuple(terms[common]), idf, matrix


def _fit_ridge(matrix: _TermMatrix, target: Floats, folds: Ints) -> tuple[Floats, Floats] | None:
    """Return the folds' mean coefficients and out-of-fold predictions, or None if they are noise.

    Both are for the standardised target. Conjugate gradients solve all folds at once, and stop when
    the out-of-fold error stops falling.
    """
    _, fold_indices = np.unique(folds, return_inverse=True)
    is_training = fold_indices[:, None] != np.arange(fold_indices.max() + 1)
    if is_training.shape[1] < 2 or not np.ptp(target):
        return None
    rows, training_counts = np.arange(len(target)), is_training.sum(axis=0)
    target = (target - target.mean()) / target.std()

    def centre(values: Floats) -> Floats:
        return values - (values * is_training).sum(axis=0) / training_counts

    gradient = matrix.multiply_transposed(centre(target[:, None]) * is_training)
    direction, coefficients = gradient, np.zeros_like(gradient)
    squared_norm, predictions, loss = (gradient**2).sum(axis=0), np.zeros(len(target)), np.inf
    for _ in range(_MAX_ITERATIONS):
        change = centre(matrix.multiply(direction))
        curvature = matrix.multiply_transposed(change * is_training) + _PENALTY * direction
        step = squared_norm / ((direction * curvature).sum(axis=0) + 1e-300)
        candidate = predictions + (change * step)[rows, fold_indices]
        if (candidate_loss := np.mean((target - candidate) ** 2)) > loss * (1 - 1e-4):
            break
        coefficients, predictions, loss = coefficients + step * direction, candidate, candidate_loss
        gradient = gradient - step * curvature
        previous_norm, squared_norm = squared_norm, (gradient**2).sum(axis=0)
        direction = gradient + squared_norm / (previous_norm + 1e-300) * direction
    if predictions @ target <= _MIN_Z_SCORE * np.linalg.norm(predictions * target) + 1e-9:
        return None
    # `transform` has no intercept, so the centred predictions are shifted to its mean.
    mean_coefficients = coefficients.mean(axis=1)
    return mean_coefficients, predictions + matrix.multiply(mean_coefficients).mean()


def _find_topics(matrix: _TermMatrix, generator: np.random.Generator) -> Floats:
    """Return the leading principal axes of the matrix, by randomised subspace iteration."""
    axes: Any = generator.standard_normal((matrix.token_terms.shape[1], _TOPIC_COUNT + 4))
    for _ in range(4):
        scores = matrix.multiply(np.linalg.qr(axes)[0])
        axes = matrix.multiply_transposed(scores - scores.mean(axis=0))
    return np.linalg.svd(axes, full_matrices=False)[0][:, :_TOPIC_COUNT]
