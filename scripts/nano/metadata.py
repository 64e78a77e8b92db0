"""A nano base's config, processors and tokenizer, which LeRobot saves as for any of its checkpoints."""

import string
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.pi0.processor_pi0 import make_pi0_pre_post_processors
from lerobot.policies.pi05.processor_pi05 import make_pi05_pre_post_processors
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from gpl.task import ACTION, STATE, get_camera_keys
from gpl_tasks.tabletop import IMAGE_SIZE
from lerobot_policy_gpl.backbones.nano import PI0NanoConfig, PI05NanoConfig

VARIANTS: dict[str, tuple[Any, Any]] = {  # the config class, and the factory of its processors
    "pi0": (PI0NanoConfig, make_pi0_pre_post_processors),
    "pi05": (PI05NanoConfig, make_pi05_pre_post_processors),
}
CHUNK_SIZE = 8
PADDED_DIMENSION_COUNT = 16  # of the state and of the action
MIN_TIME_PERIOD = 0.1  # of the flow time's embedding. A narrow model has few frequencies for it.
MIN_STD = {STATE: 0.01, ACTION: 0.001}  # Some dimensions of a robot are nearly constant.

TASK_WORDS = """task state action pick up push sweep move go press cube block can puck square corner buttons goal door
left middle right clockwise anticlockwise"""
STATE_BIN_TOKENS = [str(bin_index) for bin_index in range(-1, 256)]  # π0.5 writes its state into the prompt.
IGNORED_TEXT_PATTERN = r"\b(a|the|to|by)\b|^task:|, state:"
WORD_PATTERN = r"\p{L}+|-?\d+"


def write_metadata(variant: str, columns: dict[str, np.ndarray], output_directory: Path, action_horizon: int) -> None:
    """Write every file of a checkpoint except its weights.

    Args:
        variant: A key of `VARIANTS`.
        columns: The corpus, from which the features and their statistics are taken.
        output_directory: The checkpoint's directory.
        action_horizon: The number of each chunk's actions that are executed.
    """
    config_class, make_processors = VARIANTS[variant]
    camera = get_camera_keys(columns)[0]
    config = config_class(
        device="cpu",
        push_to_hub=False,
        input_features={
            camera: PolicyFeature(FeatureType.VISUAL, (3, IMAGE_SIZE, IMAGE_SIZE)),
            STATE: PolicyFeature(FeatureType.STATE, columns[STATE].shape[1:]),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, columns[ACTION].shape[1:])},
        image_resolution=(IMAGE_SIZE, IMAGE_SIZE),
        chunk_size=CHUNK_SIZE,
        n_action_steps=action_horizon,
        max_state_dim=PADDED_DIMENSION_COUNT,
        max_action_dim=PADDED_DIMENSION_COUNT,
        min_period=MIN_TIME_PERIOD,
    )
    statistics = {key: _compute_statistics(columns[key], min_std) for key, min_std in MIN_STD.items()}
    # The preprocessor loads its tokenizer from a path, and saves a copy in the checkpoint's `tokenizer` directory.
    with TemporaryDirectory() as tokenizer_directory:
        _make_tokenizer().save_pretrained(tokenizer_directory)
        config.text_tokenizer_name = tokenizer_directory
        for pipeline in make_processors(config, statistics):
            pipeline.save_pretrained(output_directory)
    config.text_tokenizer_name = "tokenizer"
    config.save_pretrained(output_directory)


def _compute_statistics(column: np.ndarray, min_std: float) -> dict[str, torch.Tensor]:
    values = torch.from_numpy(column)
    return {
        "mean": values.mean(dim=0),
        "std": values.std(dim=0).clamp(min=min_std),
        "q01": values.quantile(0.01, dim=0),
        "q99": values.quantile(0.99, dim=0),
    }


def _make_tokenizer() -> PreTrainedTokenizerFast:
    """Return a tokenizer with one token for each task word and state bin, which splits other words into characters.

    It drops punctuation and the most common words, since a token costs as much as an image patch.
    """
    characters = string.ascii_lowercase + string.digits
    continuations = [f"##{character}" for character in characters]
    tokens = ["<pad>", "<bos>", "<unk>", *STATE_BIN_TOKENS, *TASK_WORDS.split(), *characters, *continuations]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}

    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    drop_ignored_text = normalizers.Replace(Regex(IGNORED_TEXT_PATTERN), " ")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), drop_ignored_text])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORD_PATTERN), "removed", invert=True)
    special_tokens = [("<bos>", vocabulary["<bos>"])]
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=special_tokens)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<bos>", unk_token="<unk>")
