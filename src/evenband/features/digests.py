"""Digests, which let a model recognise a label without storing its text."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

Value = TypeVar("Value")

_PREFIX, _DIGEST_BYTES = "digest:", 8


def is_digest(label: Any) -> bool:
    """Return whether `label` is a result of `digest_label`."""
    return (
        isinstance(label, str)
        and label.startswith(_PREFIX)
        and len(label) == len(_PREFIX) + 2 * _DIGEST_BYTES
    )


def digest_label(label: str) -> str:
    """Return the digest of `label`. A digest is returned unchanged."""
    if is_digest(label):
        return label
    content = label.encode(errors="surrogatepass")
    return _PREFIX + hashlib.blake2b(content, digest_size=_DIGEST_BYTES).hexdigest()


def look_up_label(mapping: Mapping[str, Value], label: str, default: Value) -> Value:
    """Return the value that `mapping` stores under `label` or under its digest."""
    return mapping[label] if label in mapping else mapping.get(digest_label(label), default)


def reveal_labels(stored: Sequence[Any], candidates: Iterable[Any]) -> list[Any]:
    """Return `stored` with each digest replaced by the candidate that has that digest, if any."""
    by_digest = {
        digest_label(label): label
        for label in candidates
        if isinstance(label, str) and not is_digest(label)
    }
    return [by_digest.get(label, label) for label in stored]
