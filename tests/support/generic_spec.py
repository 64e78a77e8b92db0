"""The specification of a base that needs no checkpoint."""

from gpl.backbone import BackboneSpec

GENERIC_SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
# Like π0.5's base checkpoint, it is tuned to no robot.
GENERIC_SPEC = BackboneSpec(
    slots=GENERIC_SLOTS,
    renames={},
    image_size=224,
    max_state=32,
    max_action=32,
    chunk=50,
    execute=50,
    denoising_steps=10,
    state_method="QUANTILES",
    action_method="QUANTILES",
    state_scale=None,
    action_scale=None,
)
