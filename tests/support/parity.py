"""A stock π0, π0.5 or SmolVLA policy beside the backbone that is loaded from its saved checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.common.vla_utils import make_att_2d_masks, pad_vector, prepare_attention_masks_4d
from lerobot.policies.pi0.processor_pi0 import make_pi0_pre_post_processors
from lerobot.policies.pi05.processor_pi05 import make_pi05_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from lerobot.policies.smolvla.processor_smolvla import make_smolvla_pre_post_processors

from gpl.config import ExecutorConfig
from gpl.data.robot import RobotInterface
from gpl.models.executor import Executor
from gpl.nn import flow
from lerobot_policy_gpl.backbones.build import build_model
from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from support.files import copy_base
from support.small_models import make_smolvla_config, perturb_weights, save_weights

BASE_CAMERA = "observation.images.base"
UNUSED_CAMERA = "observation.images.empty"
WRIST_CAMERA = "observation.images.wrist"
STATE = "observation.state"
TASKS = ["pick up a cube", "push the red can to the far left, then lift a blue cube"]
BATCH_SIZE = len(TASKS)
CHUNK_SIZE = 50
ROBOT_SIZE = 7  # of the state and of the action
PADDED_SIZE = 32
PLAN_SIZE = 3
STEP_COUNT = 10
PROCESSOR_FACTORIES = {
    "pi0": make_pi0_pre_post_processors,
    "pi05": make_pi05_pre_post_processors,
    "smolvla": make_smolvla_pre_post_processors,
}
FAMILY_NAMES = list(PROCESSOR_FACTORIES)


@dataclass(frozen=True)
class StockCheckpoint:
    """A stock policy with every weight random, its processors, and the directory that they are saved in."""

    family: str
    directory: Path
    policy: Any
    preprocessor: Any
    postprocessor: Any


def save_stock_checkpoint(family, directory, dtype=torch.float32, **smolvla_options):
    if family == "smolvla":
        config = make_smolvla_config(directory / "vlm", dtype, **smolvla_options)
    else:
        config = Checkpoint(copy_base(f"{family}-nano", directory)).config
        config.min_period = 4e-3  # LeRobot's default
        config.dtype = dtype
        config.text_tokenizer_name = str(directory / "tokenizer")
    config.chunk_size = CHUNK_SIZE
    config.max_state_dim = PADDED_SIZE
    config.max_action_dim = PADDED_SIZE
    cameras = (BASE_CAMERA, UNUSED_CAMERA, WRIST_CAMERA)
    config.input_features = dict.fromkeys(cameras, PolicyFeature(FeatureType.VISUAL, (3, 64, 64)))
    config.input_features[STATE] = PolicyFeature(FeatureType.STATE, (ROBOT_SIZE,))
    config.output_features = {"action": PolicyFeature(FeatureType.ACTION, (ROBOT_SIZE,))}

    policy = SmolVLAPolicy(config) if family == "smolvla" else build_model(config, policy=True)
    perturb_weights(policy)
    statistics = {key: _sample_statistics() for key in (STATE, "action")}
    preprocessor, postprocessor = PROCESSOR_FACTORIES[family](config, statistics)
    for component in (config, preprocessor, postprocessor):
        component.save_pretrained(directory)
    save_weights(policy, directory)
    return StockCheckpoint(family, directory, policy.eval(), preprocessor, postprocessor)


def _sample_statistics():
    return {
        "mean": torch.randn(ROBOT_SIZE),
        "std": 1 + torch.rand(ROBOT_SIZE),
        "q01": -2 - torch.rand(ROBOT_SIZE),
        "q99": 2 + torch.rand(ROBOT_SIZE),
    }


class ParityCase:
    """A newly loaded backbone, and one batch of random observations as it and the stock policy read them."""

    def __init__(self, stock):
        self.stock = stock
        self.backbone = Checkpoint(stock.directory).load_backbone("cpu")
        self.interface = RobotInterface.from_base(self.backbone.spec).rename_cameras({UNUSED_CAMERA: ""})
        batch = {
            WRIST_CAMERA: torch.rand(BATCH_SIZE, 3, 48, 80),
            BASE_CAMERA: torch.rand(BATCH_SIZE, 3, 64, 64),
            STATE: torch.randn(BATCH_SIZE, ROBOT_SIZE),
            "task": TASKS,
        }
        observations = [{key: values[index] for key, values in batch.items()} for index in range(BATCH_SIZE)]
        self.stock_batch = stock.preprocessor(batch)
        self.inputs = self.interface.read_observations(observations)
        self.state = self.inputs.state
        self.prefix = self.backbone.encode(self.inputs)
        self.noise = torch.randn(BATCH_SIZE, CHUNK_SIZE, PADDED_SIZE)
        self.plan = torch.randn(BATCH_SIZE, PLAN_SIZE)

    def build_executor(self, randomize_lora=True, **options):
        executor = Executor(self.backbone, ExecutorConfig(**options), PLAN_SIZE, ROBOT_SIZE)
        for name, weight in executor.weights.items():
            if randomize_lora and "lora_B" in name:
                weight.data.normal_(0, 0.1)
        return executor

    def predict_stock_actions(self):
        chunks = self.stock.policy.predict_action_chunk(self.stock_batch, noise=self.noise)
        return self.stock.postprocessor(chunks)

    @torch.no_grad()
    def predict_actions(self, executor=None, guidance=1, step_count=STEP_COUNT):
        """Return the backbone's actions: with the plan through `executor`, or by default with no plan tokens."""
        if executor is None:
            velocity = self.backbone.denoiser(self.prefix, self.state)
        else:
            velocity = executor.make_velocity(self.prefix, self.state, self.plan, guidance)
        return self.decode_chunks(flow.integrate_velocity(velocity, self.noise[:, None], step_count))

    def decode_chunks(self, chunks):
        return self.interface.action.unnormalize(chunks[:, 0, :, :ROBOT_SIZE])

    def compute_joint_velocity(self, plan_tokens, sees_plan, actions, time):
        """Run LeRobot's single pass over both towers, with the padded prompt, the empty camera and the plan tokens."""
        model = self.stock.policy.model
        plan_token_count = plan_tokens.shape[1]
        prefix_tokens, prefix_mask, prefix_starts = self._embed_stock_prefix()
        suffix_tokens, suffix_mask, suffix_starts, condition = self._embed_stock_suffix(actions, time)
        if condition is not None:
            *_, clean_condition = self._embed_stock_suffix(actions, torch.zeros(BATCH_SIZE))
            plan_condition = clean_condition[:, None].expand(-1, plan_token_count, -1)
            action_condition = condition[:, None].expand(-1, CHUNK_SIZE, -1)
            condition = torch.cat([plan_condition, action_condition], dim=1)

        plan_mask = sees_plan.expand(-1, plan_token_count)
        plan_starts = (torch.arange(plan_token_count) == 0).expand(BATCH_SIZE, -1)
        token_mask = torch.cat([prefix_mask, plan_mask, suffix_mask], dim=1)
        segment_starts = torch.cat([prefix_starts, plan_starts, suffix_starts], dim=1)
        attention_mask = make_att_2d_masks(token_mask, segment_starts)

        prefix_length = prefix_mask.sum(dim=1, keepdim=True)
        prefix_positions = prefix_mask.cumsum(dim=1) - 1
        plan_positions = prefix_length.expand(-1, plan_token_count)
        suffix_positions = prefix_length + suffix_mask.cumsum(dim=1) - 1
        arguments = {
            "position_ids": torch.cat([prefix_positions, plan_positions, suffix_positions], dim=1),
            "inputs_embeds": [prefix_tokens, torch.cat([plan_tokens, suffix_tokens], dim=1)],
            "use_cache": False,
        }
        if self.stock.family == "smolvla":
            outputs, _ = model.vlm_with_expert.forward(attention_mask, **arguments)
        else:
            attention_mask = prepare_attention_masks_4d(attention_mask)
            outputs, _ = model.paligemma_with_expert.forward(attention_mask, adarms_cond=[None, condition], **arguments)
        _, expert_features = outputs
        return model.action_out_proj(expert_features[:, -CHUNK_SIZE:])

    def _embed_stock_prefix(self):
        policy = self.stock.policy
        batch = self.stock_batch
        prompt = (batch["observation.language.tokens"], batch["observation.language.attention_mask"])
        if self.stock.family == "smolvla":
            state = pad_vector(batch[STATE], PADDED_SIZE)
            return policy.model.embed_prefix(*policy.prepare_images(batch), *prompt, state)
        return policy.model.embed_prefix(*policy._preprocess_images(batch), *prompt)

    def _embed_stock_suffix(self, actions, time):
        """Return the tokens, their mask, their segment starts, and the adaptive norms' condition or None."""
        model = self.stock.policy.model
        if self.stock.family == "smolvla":
            return *model.embed_suffix(actions, time), None
        if self.stock.family == "pi0":
            state = pad_vector(self.stock_batch[STATE], PADDED_SIZE)
            return model.embed_suffix(state, actions, time)
        return model.embed_suffix(actions, time)
