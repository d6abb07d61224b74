"""A prompt's length in tokens: counted by the model's tokenizer, or estimated from its characters."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from vrambench.catalog.hub import downloaded_file, is_hub_id
from vrambench.catalog.models import local_file

Chat = list[dict[str, str]]
Prompt = str | Chat

# English prose has about 4 characters to a token, and mathematics and code about 3.
CHARACTERS_PER_TOKEN = 3.5
# A chat template marks each turn, and many add a system prompt of their own.
_TOKENS_PER_TURN = 5
_TEMPLATE_TOKENS = 24


def as_prompt(cell: Any) -> Prompt | None:
    """The text or the turns in a table's cell, without images and without a closing answer."""
    if isinstance(cell, str):
        return cell
    if not isinstance(cell, list):
        return None
    turns = [turn for turn in cell if isinstance(turn, dict) and "content" in turn]
    chat = [{"role": str(turn.get("role") or "user"), "content": _text(turn["content"])} for turn in turns]
    return (chat[:-1] if len(chat) > 1 and chat[-1]["role"] == "assistant" else chat) or None


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return str(content or "")


def estimate_tokens(prompt: Prompt) -> int:
    """A character outside ASCII counts as a token."""
    if isinstance(prompt, list):
        return _TEMPLATE_TOKENS + sum(_TOKENS_PER_TURN + estimate_tokens(turn["content"]) for turn in prompt)
    plain = len(prompt.encode("ascii", errors="ignore"))
    return round(plain / CHARACTERS_PER_TOKEN) + len(prompt) - plain


def token_counter(model: str) -> Callable[[Prompt], int] | None:
    """Counts as the trainer would, if the tokenizer and transformers are on this machine."""
    name = "tokenizer_config.json"
    config = local_file(model, name) or (downloaded_file(model, name) if is_hub_id(model) else None)
    if config is None or find_spec("transformers") is None:
        return None
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            config.parent, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # A missing file, remote code or a missing library each raise something else.
        return None

    def count(prompt: Prompt) -> int:
        if isinstance(prompt, str):
            return len(tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"])
        if not tokenizer.chat_template:
            return _TEMPLATE_TOKENS + sum(_TOKENS_PER_TURN + count(turn["content"]) for turn in prompt)
        try:
            return count(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False))
        except Exception:  # Templates refuse turns that they do not expect, with errors of their own.
            return estimate_tokens(prompt)

    # Without its vocabulary file, a tokenizer still loads, and yields next to nothing.
    return count if count("one two three four") >= 4 else None
