"""Tokenization of the prompt, and the lengths that it is padded to for CUDA graphs."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from lerobot.processor import TransitionKey, create_transition
from torch import Tensor

from gpl.errors import ObservationError
from gpl.task import STATE, TASK

BUCKET_SIZE = 64  # tokens
MAX_CACHED_TASKS = 4096
MAX_QUOTED_CHARACTERS = 60  # of a task, in an error message


class PromptEncoder:
    """Turns tasks and states into the token ids that a base was trained on.

    Args:
        tokenizer: The base's tokenizer, whose `model_max_length` limits the prompt.
        prompt_step: LeRobot's processor step that formats the prompt's text, or None to use the task as it is.

    Attributes:
        bucket_lengths: The lengths that a prompt may be padded to, in ascending order.
    """

    def __init__(self, tokenizer: Any, prompt_step: Any) -> None:
        self.tokenizer = tokenizer
        self.prompt_step = prompt_step
        max_length = tokenizer.model_max_length
        self.bucket_lengths = (*range(BUCKET_SIZE, max_length - BUCKET_SIZE // 2, BUCKET_SIZE), max_length)
        self._count_max_tokens = lru_cache(MAX_CACHED_TASKS)(self._count_tokens_at_max_state)

    def get_bucket_length(self, task: str, state_size: int) -> int:
        """Return the shortest bucket that holds the task's prompt in any state.

        π0.5 writes the state into its prompt. Padding for the longest state keeps the shape fixed for an episode.
        """
        index = bisect_left(self.bucket_lengths[:-1], self._count_max_tokens(task, state_size))
        return self.bucket_lengths[index]

    def encode_prompts(
        self, tasks: Sequence[str], states: Float[Tensor, "batch state"], min_length: int = 0
    ) -> tuple[Int[Tensor, "batch token"], Bool[Tensor, "batch token"]]:
        """Return the token ids and the mask of non-padding ones, padded on the right to at least `min_length`.

        Raises:
            ObservationError: If a prompt has more tokens than the base reads.
        """
        rows = self._tokenize_prompts(tasks, states)
        lengths = [len(row) for row in rows]
        if max(lengths) > self.tokenizer.model_max_length:
            task = tasks[lengths.index(max(lengths))]
            raise ObservationError(
                f"The prompt for {task[:MAX_QUOTED_CHARACTERS]!r} has {max(lengths)} tokens, and this base "
                f"reads at most {self.tokenizer.model_max_length}. Shorten the task text."
            )
        padded_length = max(*lengths, min_length)
        padding = [self.tokenizer.pad_token_id]
        token_ids = [row + padding * (padded_length - len(row)) for row in rows]
        mask = torch.arange(padded_length) < torch.tensor(lengths)[:, None]
        return torch.tensor(token_ids), mask

    def _tokenize_prompts(self, tasks: Sequence[str], states: Tensor) -> list[list[int]]:
        prompts = list(tasks)
        if self.prompt_step is not None:
            transition = create_transition({STATE: states}, complementary_data={TASK: prompts})
            prompts = self.prompt_step(transition)[TransitionKey.COMPLEMENTARY_DATA][TASK]
        return self.tokenizer(prompts)["input_ids"]

    def _count_tokens_at_max_state(self, task: str, state_size: int) -> int:
        """A normalized state of 1 is written as 255, which has the most digits."""
        return len(self._tokenize_prompts([task], torch.ones(1, state_size))[0])
