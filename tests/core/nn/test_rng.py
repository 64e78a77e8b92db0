"""Seeded random number generators."""

import torch

from gpl.nn.rng import make_generator, seed_initialization


def test_a_generator_depends_on_its_keys_and_their_order():
    assert make_generator(1, 2).initial_seed() == make_generator(1, 2).initial_seed()
    assert make_generator(1, 2).initial_seed() != make_generator(2, 1).initial_seed()


def test_seeded_initialization_is_repeatable_and_restores_the_global_generator():
    with seed_initialization(3):
        expected = torch.rand(4)
    torch.rand(1)
    global_state = torch.get_rng_state()
    with seed_initialization(3):
        assert torch.equal(torch.rand(4), expected)
    assert torch.equal(torch.get_rng_state(), global_state)
