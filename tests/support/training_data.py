"""Training data on a bundled base, for tests of single trainers."""

from lerobot_policy_gpl.backbones.checkpoint import Checkpoint
from lerobot_policy_gpl.fit_job import FitJob


def load_nano_training_data(dataset, config=None):
    """Return the `TrainingData` of `dataset`, on a newly loaded `pi0-nano`."""
    job = FitJob(Checkpoint("pi0-nano"), dataset, config or {}, device="cpu")
    return job.training_data
