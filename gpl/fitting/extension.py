"""More training steps for the executor of a finished run."""

import logging
from pathlib import Path

from gpl.fitting.executor_trainer import ExecutorTrainer
from gpl.fitting.frame_sampler import FrameSampler
from gpl.fitting.training_data import TrainingData
from gpl.nn import distributed
from gpl.nn.training_state import save_training_state
from gpl.runs.manifest import FitSpec
from gpl.runs.run import Run

logger = logging.getLogger(__name__)


def make_extension_trainer(
    run: Run, fit_spec: FitSpec, training_data: TrainingData, checkpoint: Path
) -> ExecutorTrainer:
    """Return a trainer that continues from the run's last step, on the learning rate schedule of the longer fit.

    A run stores no optimizer state, so the optimizer starts anew.

    Args:
        run: The run, on the backbone of `training_data`.
        fit_spec: The run's spec with more steps.
        training_data: The run's demos.
        checkpoint: The file to pass to the trainer. Unless it exists, it is written with the run's weights.
    """
    executor = run.executor
    completed_steps = run.manifest.get_executor_steps(run.manifest.is_new_scene)
    total_steps = fit_spec.get_executor_steps(run.manifest.is_new_scene)
    logger.info(f"Continuing the run {run.id} from step {completed_steps} to {total_steps}, with its plan head")
    executor.config = fit_spec.config.executor.model_copy(update={"steps": total_steps})
    if distributed.get_rank() == 0 and not checkpoint.exists():
        save_training_state(checkpoint, completed_steps, executor.weights, optimizers=[])
    distributed.wait_for_processes()

    trainer = ExecutorTrainer(training_data, run.planner.held_out_error, executor.new_scene)
    trainer.executor = executor
    if run.planner.estimator is not None:
        is_trained = ~run.planner.estimator.record.is_held_out.cpu().numpy()
        trainer.sampler = FrameSampler.from_training_data(training_data, is_trained)
    return trainer
