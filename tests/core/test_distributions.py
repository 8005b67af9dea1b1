import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as reference
from torch.testing import assert_close

from purerl.core.distributions import ActionDistribution, Categorical, Gaussian, SquashedGaussian

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


@seeded
@given(
    st.integers(0, 2**32), st.integers(1, 4), st.lists(st.integers(1, 5), min_size=1, max_size=3)
)
def test_a_mixed_action_equals_torch_distributions(seed, size, sizes):
    mean, log_std, noise = normal(seed, 3, 6, size)
    logits, scores, mask = normal(seed + 1, 3, 6, sum(sizes))
    mask = mask > 0
    mask[:, np.cumsum([0, *sizes[:-1]])] = True
    ours = ActionDistribution(Gaussian(mean, log_std), Categorical.of(logits, tuple(sizes), mask))
    action = ours.sample({"continuous": noise, "discrete": scores.sigmoid()}).double()

    gaussian = reference.Normal(mean, log_std.exp())
    branches = [
        reference.Categorical(logits=x) for x in logits.masked_fill(~mask, -np.inf).split(sizes, -1)
    ]
    log_prob = sum(branch.log_prob(action[:, size + k]) for k, branch in enumerate(branches))
    assert_close(ours.log_prob(action), log_prob + gaussian.log_prob(action[:, :size]).sum(-1))
    assert_close(
        ours.entropy(), sum(branch.entropy() for branch in branches) + gaussian.entropy().sum(-1)
    )
    assert_close(
        ours.discrete.probabilities(), torch.cat([branch.probs for branch in branches], -1)
    )
    assert ours.log_prob(action).isfinite().all()  # So no forbidden choice was drawn.


@seeded
@given(st.integers(0, 2**32))
def test_the_squashed_gaussian_equals_torch_distributions(seed):
    mean, log_std, noise = normal(seed, 3, 5, 2) / 2
    ours = SquashedGaussian(Gaussian(mean, log_std))
    theirs = reference.TransformedDistribution(
        reference.Normal(mean, log_std.exp()), reference.TanhTransform()
    )
    action = ours.sample(noise)
    assert_close(ours.noise_log_prob(noise), theirs.log_prob(action).sum(-1))
    assert_close(ours.log_prob(action), theirs.log_prob(action).sum(-1))
    assert_close(ours.mode(), mean.tanh())


def test_a_saturated_tanh_keeps_its_log_probability_and_gradient():
    def log_prob(mean):
        return SquashedGaussian(Gaussian(mean, torch.zeros(1))).noise_log_prob(torch.zeros(1))

    gradient, value = torch.func.grad_and_value(log_prob)(torch.tensor([10.0]))
    assert value == pytest.approx(17.695, abs=1e-3)
    assert gradient == pytest.approx(2)


@pytest.mark.parametrize(("mask", "entropy"), [([1, 0, 1, 0], 0.6931), ([0, 0, 1, 0], 0)])
def test_forbidden_choices_add_no_entropy(mask, entropy):
    choices = Categorical.of(torch.zeros(4), (4,), torch.tensor(mask).bool())
    assert choices.entropy() == pytest.approx(entropy, abs=1e-4)
    assert choices.probabilities().tolist() == pytest.approx([flag / sum(mask) for flag in mask])


def test_samples_follow_the_probabilities():
    choices = Categorical.of(torch.tensor([0.2, 0.5, 0.3, 9.0]).log(), (4,), torch.arange(4) < 3)
    noise = torch.from_numpy(np.random.default_rng(0).random((40_000, 4), np.float32))
    shares = choices.sample(noise).ravel().bincount(minlength=4) / len(noise)
    assert shares.tolist() == pytest.approx([0.2, 0.5, 0.3, 0], abs=0.01)
