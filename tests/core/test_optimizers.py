import pytest
import torch

from purerl.core.optimizers import SGD, Adam, RMSprop, clip_by_global_norm, descend
from purerl.core.trees import tree_map
from tests.helpers import assert_trees_close

PAIRS = {
    "adam": (Adam(eps=1e-5), lambda params: torch.optim.Adam(params, 0.01, eps=1e-5)),
    "rmsprop": (RMSprop(eps=1e-5), lambda params: torch.optim.RMSprop(params, 0.01, eps=1e-5)),
    "sgd": (SGD(), lambda params: torch.optim.SGD(params, 0.01)),
    "momentum": (SGD(0.9), lambda params: torch.optim.SGD(params, 0.01, momentum=0.9)),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("max_norm", [0.5, 1e3])
def test_each_step_equals_torch_optim(name, max_norm):
    torch.manual_seed(0)
    ours, build = PAIRS[name]
    params = {"weight": torch.randn(3, 4), "bias": torch.randn(3)}
    twins = tree_map(lambda param: param.clone().requires_grad_(), params)
    theirs, state = build(twins.values()), ours.init(params)
    for _ in range(30):
        gradients = tree_map(torch.randn_like, params)
        for key, twin in twins.items():
            twin.grad = gradients[key].clone()
        torch.nn.utils.clip_grad_norm_(twins.values(), max_norm)
        theirs.step()
        direction, state = ours.update(clip_by_global_norm(gradients, max_norm), state)
        params = descend(params, direction, 0.01)
        assert_trees_close(params, twins, rtol=0, atol=1e-6)


def test_adam_counts_past_what_float32_can():
    gradient = {"weight": torch.ones(1)}
    state = Adam().init(gradient)._replace(steps=torch.tensor(2**24))
    assert Adam().update(gradient, state)[1].steps == 2**24 + 1
