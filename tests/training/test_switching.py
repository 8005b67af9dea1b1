import math

import pytest
import torch
from torch.nn.functional import linear

from purerl.core.trees import tree_leaves, tree_map
from purerl.training.compiler import Kernel, compile_kernels, critics, inductor, products, ragged
from purerl.training.lockstep import Lockstep, assign
from tests.helpers import assert_trees_close
from tests.training.test_compiler import CASES, ROUNDING, after_learning

CRITICS, SAMPLES, INPUTS = 2, 24, 30
USUAL_THRESHOLD = critics.FEWEST_MULTIPLICATIONS
ON, OFF, SWITCHES = 50.0, -50.0, 0.0
BIASES = {
    "mixed": [ON, SWITCHES, OFF, SWITCHES, ON],
    "all switch": [SWITCHES],
    "all on": [ON],
    "all off": [OFF],
    "none switch": [OFF, ON],
}


@pytest.fixture(autouse=True)
def _any_size(monkeypatch):
    monkeypatch.setattr(critics, "FEWEST_MULTIPLICATIONS", 0)


def problem(biases, units=40, outputs=1, seed=0):
    """Critics whose units are on, off or switching as their biases say, and their inputs."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(SAMPLES, INPUTS), (units, INPUTS), (outputs, units)]
    x, layer, head = (torch.randn(CRITICS, *shape, generator=generator) / 2 for shape in shapes)
    bias = torch.tensor((BIASES[biases] * units)[:units]).repeat(CRITICS, 1)
    bias[1, : units // 2] = bias[1, 0]  # The critics need different numbers of rows.
    return x, layer, bias, head


def gradients(arguments, activation=torch.relu):
    def critic(x, layer, bias, head):
        return linear(activation(linear(x, layer, bias)), head, head.sum(-1))

    def loss(each):  # Each critic has no slope where the other is the minimum.
        return torch.vmap(critic)(*each).amin(0).square().mean()

    return torch.func.grad(loss)(arguments)


def kernel_for(problems, **options):
    arguments = tree_map(lambda *leaves: torch.stack(leaves), *problems)
    results = tree_map(torch.zeros_like, arguments)
    kernel = Lockstep(len(problems), torch.device("cpu")).kernel(
        "gradients", lambda each, out: assign(out, gradients(each, **options)), (arguments, results)
    )
    return kernel, arguments, results


def rewritten(problems, **options):
    """The gradients from the rewritten graph, and how many of its products were rewritten."""
    kernel, _, results = kernel_for(problems, **options)
    graph = inductor.trace(kernel, 1)
    critics.compress_gradients(graph.graph, kernel.members)
    graph.recompile()
    graph(*kernel.tensors)
    return results, graph.code.count("switching_times")


def assert_right(results, problems, **options):
    for member, each in enumerate(problems):
        expected = gradients(each, **options)
        for result, wanted in zip(results, expected, strict=True):
            torch.testing.assert_close(
                result[member], wanted, rtol=0, atol=1e-5 * wanted.abs().max().item()
            )


@pytest.mark.parametrize("units", [32, 37])
@pytest.mark.parametrize("biases", BIASES)
def test_the_gradients_are_those_of_autograd(biases, units):
    problems = [problem(biases, units)]
    results, count = rewritten(problems)
    assert count == 2
    assert_right(results, problems)


def test_a_members_bits_do_not_depend_on_its_neighbour():
    own = problem("mixed")
    (first, count), (second, _) = (
        rewritten([problem(other, seed=1), own]) for other in ("all switch", "all off")
    )
    assert count == 2
    assert all(torch.equal(a[1], b[1]) for a, b in zip(first, second, strict=True))
    assert_right(first, [problem("all switch", seed=1), own])


def test_a_member_that_has_diverged_leaves_its_neighbour_alone():
    own, diverged = problem("mixed"), tree_map(lambda x: x * math.nan, problem("mixed"))
    results, _ = rewritten([own, diverged])
    assert_right(results, [own])


@pytest.mark.parametrize(
    ("outputs", "activation"),
    [(2, torch.relu), (1, torch.tanh), (1, lambda x: (2 * x).relu()), (1, lambda x: x.relu() ** 2)],
)
def test_other_layers_are_left_as_they_are(outputs, activation):
    problems = [problem("all switch", outputs=outputs)]
    results, count = rewritten(problems, activation=activation)
    assert count == 0
    assert_right(results, problems, activation=activation)


def test_sac_at_its_defaults_has_three_such_products_and_the_same_update(tmp_path, monkeypatch):
    monkeypatch.setattr(critics, "FEWEST_MULTIPLICATIONS", USUAL_THRESHOLD)
    monkeypatch.setattr(products, "onednn_is_faster", lambda: False)
    expected = after_learning(tmp_path / "plain", *CASES["sac-default-widths"])
    counts = []

    def use_rewritten(kernel):
        graph = inductor.trace(kernel, 2)
        critics.compress_gradients(graph.graph, kernel.members)
        graph.recompile()
        kernel.run = lambda: graph(*kernel.tensors)
        counts.append(graph.code.count("switching_times"))

    monkeypatch.setattr(Kernel, "use_tape", use_rewritten)
    results = after_learning(tmp_path / "rewritten", *CASES["sac-default-widths"])
    assert max(counts) == 3
    assert_trees_close(results, expected, **ROUNDING)


@pytest.mark.slow
def test_one_compiled_program_follows_the_units_as_they_change():
    kernel, arguments, results = kernel_for([problem("mixed", 37)] * 2)
    assert compile_kernels([kernel], None, 2, lambda: None) is None
    assert sum(step.__module__ == ragged.__name__ for step in kernel.run.args[0]) == 2
    for biases in BIASES:
        problems = [problem(biases, 37), problem("mixed", 37, seed=1)]
        for leaf, *values in zip(arguments, *map(tree_leaves, problems), strict=True):
            leaf.copy_(torch.stack(values))
        kernel.run()
        assert_right(results, problems)
