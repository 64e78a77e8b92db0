"""The metrics of sampled plans."""

import numpy as np

from gpl.evaluation.experiments import SampledScene, compute_invalid_fraction, compute_mode_coverage


def make_scene(distances):
    return SampledScene(seed=0, observation={}, draws=None, pixels=None, distances=np.array(distances))


def test_coverage_counts_scenes_and_invalid_fraction_counts_samples():
    covered_scene = make_scene([[0.01, 0.5], [0.5, 0.01]])
    uncovered_scene = make_scene([[0.01, 0.5], [0.5, 0.03]])
    scenes = [covered_scene, uncovered_scene]
    assert compute_mode_coverage(scenes).value == 1 / 2
    assert compute_invalid_fraction(scenes) == 1 / 4
