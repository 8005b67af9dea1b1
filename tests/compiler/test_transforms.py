from typing import NamedTuple

import numpy as np
import pytest
import torch

import purerl
from purerl.compiler import program
from purerl.compiler.loops import Store
from purerl.core.trees import tree_index, tree_leaves, tree_map
from tests.helpers import assert_trees_close


@pytest.fixture(params=["tape", pytest.param("native", marks=pytest.mark.slow)])
def jit(request, monkeypatch):
    """The tape runs the very schedule that the compilers are given."""
    if request.param == "tape":
        monkeypatch.setattr(program, "_first_that_works", lambda *_: (program.Outcome("torch"), []))
    return lambda function: purerl.jit(function, compile=True)


@pytest.fixture
def taped(monkeypatch):
    monkeypatch.setattr(program, "_first_that_works", lambda *_: (program.Outcome("torch"), []))
    return lambda function: purerl.jit(function, compile=True)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def nested(state, xs, count):
    """Swapped carries, a loop in a loop, a closure, and values that outlive their loop."""
    scale = state["a"].sum().tanh()

    def inner(carry, x):
        a, b = carry
        return (b + scale * x, a.flip(0)), (a * b).sum()

    def outer(carry, x):
        (a, b), sums = purerl.scan(inner, (carry["a"], carry["b"]), x, count=count)
        return {"a": a.tanh(), "b": b + carry["a"], "none": None}, sums

    new, sums = purerl.scan(outer, state, xs)
    return new, sums + state["b"][0], "text"


@pytest.mark.parametrize("members", [0, 3])
def test_jit_of_loops_equals_python(jit, members):
    shape = (members,) * bool(members)
    function = purerl.vmap(lambda *x: nested(*x)[:2]) if members else nested
    compiled = jit(function)
    for seed, count in enumerate([2, 0, 5]):
        state = {"a": random(*shape, 4, seed=seed), "b": random(*shape, 4, seed=9), "none": None}
        counts = torch.tensor([count, 1, 3] if members else count)
        arguments = state, random(*shape, 3, 5, 4, seed=seed), counts
        before = tree_map(torch.clone, arguments)
        found, wanted = compiled(*arguments), function(*arguments)
        assert_trees_close(found[:2], wanted[:2])
        assert found[2:] == wanted[2:]
        assert_trees_close(arguments, before, rtol=0, atol=0)
        for member in range(members):
            assert_trees_close(
                tree_index(found, member), nested(*tree_index(arguments, member))[:2]
            )


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_keep_their_meaning_when_memory_is_reused(seed):
    def block(rng, values, depth):
        values = list(values)

        def some(count):
            return tuple(values[k] for k in rng.integers(len(values), size=count))

        for _ in range(rng.integers(1, 5)):
            a, b = some(2)
            kind = rng.integers(7 if depth < 2 else 5)
            if kind < 5:
                values.append([(a + b).sin, a.clone, a.t, b.cos, lambda a=a: a][kind]())
                continue
            inner_seed = rng.integers(2**31)

            def body(carry, _, inner_seed=inner_seed, outside=tuple(values[-2:])):
                *new, y = block(np.random.default_rng(inner_seed), (*outside, *carry), depth + 1)
                return tuple(new), y

            carry, ys = purerl.scan(body, (a, b), length=3)
            values += [*carry, ys[rng.integers(3)]]
        return some(3)

    def function(*values):
        return block(np.random.default_rng(seed), values, 0)

    def in_place(*tensors):
        purerl.compiler.loops.assign(tensors, function(*tensors))

    wanted = tuple(random(2, 2, seed=k) for k in range(3))
    bound = program.Program(in_place, [x.clone() for x in wanted], description="random")
    program.compile_programs([bound], False, 1)
    assert bound.schedule
    for _ in range(3):
        bound.run()
        wanted = function(*wanted)
        torch.testing.assert_close(bound.tensors, wanted)


def test_a_body_is_traced_once_however_long_the_loop(taped):
    calls = []

    def body(total, x):
        calls.append(None)
        return total + x, total

    total, before = taped(lambda xs: purerl.scan(body, torch.zeros(()), xs))(torch.ones(1_000))
    assert (total, before[-1], len(calls)) == (1_000, 999, 1)


def test_a_carry_that_starts_the_same_may_differ_by_member(taped):
    sums = taped(purerl.vmap(lambda xs: purerl.scan(lambda c, x: (c + x, ()), torch.zeros(()), xs)))
    assert sums(torch.arange(6.0).reshape(2, 3))[0].tolist() == [3, 12]


def test_results_outlive_later_calls_and_constants_select_a_program(taped):
    power = taped(lambda x, exponent=2: x**exponent)
    first = power(np.array([2.0]))
    assert [x.item() for x in (power(first), power(first, exponent=3), first)] == [16, 64, 4]
    assert power(torch.ones(2, dtype=torch.int64)).dtype == torch.int64


class Ring(NamedTuple):
    store: Store
    cursor: torch.Tensor


def push(ring, value):
    return Ring(ring.store.put(ring.cursor, {"x": value[None]}), ring.cursor + 1)


@pytest.mark.parametrize("mode", [False, True])
def test_only_jit_writes_a_store_in_place_and_two_states_do_not_mix(taped, mode):
    step = taped(push) if mode else purerl.jit(push, compile=False)
    first, second = (Ring(Store({"x": torch.zeros(3)}), torch.tensor([0])) for _ in range(2))
    column = first.store.columns["x"]
    assert push(first, torch.tensor(7.0)).store.columns["x"][0] == 7 and not column.any()
    for value in (1.0, 2.0):
        first, second = step(first, torch.tensor(value)), step(second, torch.tensor(-value))
    assert first.store.columns["x"] is column
    assert (column.tolist(), second.store.columns["x"].tolist()) == ([1, 2, 0], [-1, -2, 0])


def through_a_scan(x):
    return purerl.scan(lambda c, _: (c * x, ()), torch.ones(()), length=3)[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x if x > 2.5 else -x, "Python number"),
        (lambda x: x * x.tolist(), "out of torch"),
        (lambda x: torch.tensor(x.numpy() * np.ones(())), "out of torch"),
        (lambda x: x[None][x[None] > 2.5].sum(), "shape depends"),
        (torch.func.grad(through_a_scan), "gradient through a scan"),
    ],
)
def test_what_cannot_be_traced_runs_as_python_and_says_so(function, reason):
    compiled = purerl.jit(function)
    with pytest.warns(UserWarning, match=reason):
        assert compiled(torch.tensor(2.0)) == function(torch.tensor(2.0))
    assert compiled(torch.tensor(3.0)) == function(torch.tensor(3.0))
    with pytest.raises(purerl.PurerlError, match=reason):
        purerl.jit(function, compile=True)(torch.tensor(2.0))


def test_other_transforms_see_through_jit(taped):
    cube = taped(through_a_scan)
    assert torch.func.grad(cube)(torch.tensor(2.0)) == 12
    assert torch.vmap(cube)(torch.tensor([1.0, 2.0])).tolist() == [1, 8]
    assert taped(lambda x: cube(x) + 1)(torch.tensor(2.0)) == 9


def test_common_layers_can_be_traced(jit):
    def layers(x, index):
        rows = torch.nn.functional.one_hot(index, 4) + torch.nn.functional.embedding(index, x)
        mixed = torch.nn.functional.scaled_dot_product_attention(*[rows[None, None]] * 3)
        literal = torch.tensor([1.0, 2.0, 3.0, 4.0])
        literal += x[0]
        return torch.nn.functional.layer_norm(mixed, (4,)).squeeze_(0) @ literal

    compiled = jit(layers)
    for seed in range(2):
        arguments = random(4, 4, seed=seed), torch.tensor([seed, 3])
        assert_trees_close(tree_leaves(compiled(*arguments)), tree_leaves(layers(*arguments)))


def test_scan_refuses_a_carry_that_changes_form_and_uneven_inputs():
    with pytest.raises(TypeError, match="keep its form"):
        purerl.scan(lambda c, _: (c.long(), ()), torch.zeros(()), length=2)
    with pytest.raises(ValueError, match="one length"):
        purerl.scan(lambda c, _: (c, ()), (), (torch.ones(2), torch.ones(3)))
