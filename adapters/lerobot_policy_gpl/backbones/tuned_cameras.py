"""The cameras that a LeRobot policy was fine-tuned with.

`lerobot-train` keeps the pretrained model's camera slots in the config, even those that the dataset does not fill. A
camera reaches the slot that `rename_map` names, or else the slot of its own name, and any other camera is ignored.
The saved statistics are those of the dataset, so they show which cameras it had.
"""

from collections.abc import Collection
from dataclasses import replace

from gpl.backbone import BackboneSpec
from gpl.data.cameras import UNUSED_SLOT
from lerobot_policy_gpl.backbones.preprocessor_config import PreprocessorConfig

PLACEHOLDER_MARKER = ".empty_camera"  # in the slots that LeRobot adds for `empty_cameras`


def resolve_tuned_cameras(spec: BackboneSpec, preprocessor: PreprocessorConfig, requires_all: bool) -> BackboneSpec:
    """Return `spec` with the slot of every tuned camera in `renames`, and without the placeholders that none fills.

    Args:
        spec: A spec with all of the config's slots, and with the preprocessor's `rename_map` as its `renames`.
        preprocessor: The base's preprocessor.
        requires_all: Whether the model needs an image in every slot.
    """
    dataset_keys = preprocessor.list_camera_keys()
    has_dataset_cameras = any(key in spec.slots or spec.renames.get(key) in spec.slots for key in dataset_keys)
    camera_slots = {}
    for slot in spec.slots:
        # A key that `rename_map` renames does not reach the slot of its own name.
        keys = [key for key in (*spec.renames, slot) if spec.renames.get(key, key) == slot]
        if has_dataset_cameras and not requires_all:
            keys = _select_dataset_keys(keys, slot, dataset_keys)
        elif PLACEHOLDER_MARKER in slot and not requires_all:
            keys = [key for key in keys if key != slot]
        if keys:
            camera_slots[keys[0]] = slot

    slots = tuple(slot for slot in spec.slots if PLACEHOLDER_MARKER not in slot or slot in camera_slots.values())
    original_keys = {renamed_key: key for key, renamed_key in spec.renames.items()}
    for key in dataset_keys:
        camera_slots.setdefault(original_keys.get(key, key), UNUSED_SLOT)
    is_identity = camera_slots == {slot: slot for slot in slots}
    return replace(spec, slots=slots, renames={} if is_identity else camera_slots)


def _select_dataset_keys(keys: list[str], slot: str, dataset_keys: Collection[str]) -> list[str]:
    """LeRobot names a camera's statistics after its slot, and LeRobot 0.4 after its key in the dataset."""
    if slot in dataset_keys:
        return keys
    return [key for key in keys if key in dataset_keys]
