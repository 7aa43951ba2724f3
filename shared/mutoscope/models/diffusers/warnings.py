"""Finds the parts of a job that its pipeline will not use, so that none is dropped in silence."""

from typing import Any

from mutoscope.models.diffusers.families import Traits

NO_PROMPT = "This model takes no prompt, so the prompt had no effect."
ONLY_GUIDED = ("negative_prompt", "guidance_2", "guidance_rescale")


def unused_params(params: Any, usual: list[dict[str, Any]], traits: Traits) -> list[str]:
    """A warning for each that has no effect, unless it has one of its `usual` values."""
    why: dict[str, str] = {}
    if params.guidance is not None and params.guidance <= 1:
        why |= dict.fromkeys(ONLY_GUIDED, "`guidance` is not above 1")
        why |= {"guidance": "any under 1 counts as 1"} if params.guidance < 1 else {}
    if timesteps := getattr(params, "timesteps", None):
        fixed = ["shift"] if params.steps == len(timesteps) else ["shift", "steps"]
        why |= dict.fromkeys(fixed, "`timesteps` sets the schedule")
    return [
        f"The parameter `{name}` had no effect, as {reason}."
        for name, reason in (why | traits.lacks).items()
        if getattr(params, name, None) not in (None, "", *(each.get(name) for each in usual))
    ]


def unread_text(prompt: str, params: Any, tokenizer: Any, traits: Traits) -> list[str]:
    if tokenizer is None:
        return [NO_PROMPT] if prompt.strip() else []
    texts = {"prompt": prompt, "`negative_prompt`": getattr(params, "negative_prompt", None)}
    most = traits.arguments.get("max_sequence_length")
    return [
        f"This model reads {most} tokens, and the {name} has {count:,}. The rest had no effect."
        for name, text in texts.items()
        if text and most and (count := len(tokenizer(text, verbose=False).input_ids)) > most
    ]
