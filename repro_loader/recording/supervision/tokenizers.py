"""Find the pipeline's tokenizer, so that a witness can show words. No library is imported for that."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from typing import Any

from repro_loader.history.lessons import Vocabulary
from repro_loader.recording.callsite import callers, is_users
from repro_loader.recording.reach import parts, reachable

_MOST_OBJECTS, _WIDTH = 500, 8
_KINDS = ("PreTrainedTokenizerBase", "Tokenizer", "Encoding", "SentencePieceProcessor")
_LIBRARIES = ("transformers", "tokenizers", "tiktoken", "sentencepiece")


def _library_of(value: Any) -> str | None:
    bases = (base for base in type(value).__mro__ if base.__name__ in _KINDS)
    return next((name for base in bases if (name := base.__module__.partition(".")[0]) in _LIBRARIES), None)


def tokenizer_near(loading: Iterable[Any]) -> Any:
    """Look in the variables of the user's code, and within what loads and collates the data."""
    scopes = (scope for frame in callers() if is_users(frame) for scope in (frame.f_locals, frame.f_globals))
    variables = [value for scope in scopes for value in scope.values()]
    held = [part for value in variables for _, part in parts("", value, _WIDTH)]
    nearest = itertools.islice(reachable({"": list(loading)}, _WIDTH), _MOST_OBJECTS)
    return next(filter(_library_of, itertools.chain(variables, held, (value for _, value in nearest))), None)


def vocabulary_of(tokenizer: Any, tokens: Collection[int]) -> Vocabulary | None:
    """Return None if it cannot be the one that made these tokens."""
    try:
        match _library_of(tokenizer):
            case "transformers":
                added = [token for token, each in tokenizer.added_tokens_decoder.items() if each.special]
                word, special = tokenizer.convert_ids_to_tokens, [*tokenizer.all_special_ids, *added]
                end = tokenizer.eos_token_id
            case "tokenizers":
                added = [token for token, each in tokenizer.get_added_tokens_decoder().items() if each.special]
                word, special, end = tokenizer.id_to_token, added, None
            case "tiktoken":
                special = list(map(tokenizer.encode_single_token, tokenizer.special_tokens_set))
                word, end = lambda token: tokenizer.decode([token]), None
            case _:
                word, special, end = (
                    tokenizer.id_to_piece,
                    list(filter(tokenizer.is_control, tokens)),
                    tokenizer.eos_id(),
                )
        words = {token: word(token) for token in tokens}
    except Exception:  # Each library has its own error for a token that it lacks.
        return None
    return Vocabulary(words, special, end) if all(isinstance(each, str) for each in words.values()) else None
