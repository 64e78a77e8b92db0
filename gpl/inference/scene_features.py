"""The scene features that an outcome file stores with each plan. They remain comparable when the file is migrated."""

import json
from copy import deepcopy

import numpy as np
import safetensors.torch
from jaxtyping import Float

from gpl.backbone import Context
from gpl.models.features import FeatureExtractor
from gpl.outcomes.scene_encoder import SceneEncoder, read_inherited_weights, write_scene_encoder
from gpl.outcomes.store import OutcomeStore
from gpl.runs.manifest import Manifest
from gpl.runs.run import Run


def compute_scene_signature(manifest: Manifest) -> str:
    """Return text that is equal for runs whose backbone features and plan dimensions have the same meaning."""
    camera_slots = sorted(manifest.interface.used_cameras.values())
    return json.dumps({"base": manifest.base.sha256, "cameras": camera_slots, "plan": manifest.plans.names})


def save_scene_encoder(store: OutcomeStore, run: Run) -> None:
    """Store the weights of the run's scene features in its outcome file, unless the file has some."""
    tensors = {name: tensor.contiguous() for name, tensor in run.planner.summary.state_dict().items()}
    encoder = SceneEncoder(run.id, compute_scene_signature(run.manifest), safetensors.torch.save(tensors))
    write_scene_encoder(store, encoder)


def compute_scene_features(
    store: OutcomeStore, extractor: FeatureExtractor, context: Context
) -> Float[np.ndarray, "batch scene"]:
    """Return the features of `extractor` or, for a migrated file, those of the run that the file came from."""
    inherited_weights = read_inherited_weights(store)
    if inherited_weights is not None:
        extractor = deepcopy(extractor)
        extractor.load_state_dict(safetensors.torch.load(inherited_weights))
    return extractor.compress_features(context).cpu().numpy()
