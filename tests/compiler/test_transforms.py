import copy
import dataclasses
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch

import purerl
from purerl.compiler import program
from purerl.compiler.loops import Store, require_unspent
from purerl.core.trees import tree_index, tree_leaves, tree_map
from tests.helpers import assert_trees_close


@pytest.fixture(params=["tape", pytest.param("native", marks=pytest.mark.slow)])
def jit(request):
    if request.param == "tape":
        request.getfixturevalue("taped")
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
    assert bound.run != bound.call_python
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
    assert first.store.columns["x"].data_ptr() == column.data_ptr()
    assert (column.tolist(), second.store.columns["x"].tolist()) == ([1, 2, 0], [-1, -2, 0])


@pytest.fixture(params=["python", "tape"])
def either(request, taped):
    return taped if request.param == "tape" else lambda f: purerl.jit(f, compile=False)


def ring():
    return Ring(Store({"x": torch.zeros(4)}), torch.tensor([0]))


def contents(ring):
    require_unspent(ring)
    return ring.store.columns["x"].clone()


def pushes(ring, values, y=lambda old, new: ()):
    return purerl.scan(lambda old, x: (new := push(old, x), y(old, new)), ring, values)


VALUES = torch.tensor([1.0, 2.0])
MISUSES = {
    "two steps": lambda r, v: (push(r, v[0]), push(r, v[1])),
    "old result": lambda r, v: (push(r, v[0]), r),
    "old view": lambda r, v: (r.store.columns["x"][:2], push(r, v[0])),
    "old read": lambda r, v: (push(r, v[0]), contents(r)),
    "after a scan": lambda r, v: (pushes(r, v), r),
    "old y": lambda r, v: pushes(r, v, lambda old, new: old),
    "read in a scan": lambda r, v: purerl.scan(lambda c, x: (contents(r), push(c, x))[::-1], r, v),
    "under vmap": lambda r, v: (purerl.vmap(lambda _: push(r, v[0]).cursor)(v), r),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_store_that_jit_has_overwritten_is_refused_within_the_call(either, misuse):
    with pytest.raises(purerl.PurerlError, match="donated"):
        either(MISUSES[misuse])(ring(), VALUES)


@pytest.mark.parametrize(
    "function",
    [
        lambda r, v: pushes(r, v, lambda old, new: new),
        lambda r, v: pushes(pushes(push(r, v[1]), v)[0], v[:1]),
        lambda r, v: purerl.scan(lambda c, x: (pushes(c, x * v)[0], ()), r, v),
        lambda r, v: (purerl.scan(lambda c, x: (c, contents(r)), r, v), contents(r)),
        lambda r, v: purerl.scan(lambda c, x: ((push(c[0], x), c[1]), ()), (ring(),) * 2, v),
        lambda r, v: purerl.vmap(lambda x: pushes(r, x * v))(v),
        lambda r, v: (push(Ring(Store({"x": v}), r.cursor), v[1]), v + 0),
    ],
)
def test_stores_under_jit_equal_those_without(either, function):
    compiled = either(function)
    for values in (VALUES, -VALUES):
        assert_trees_close(compiled(ring(), values), function(ring(), values))


def test_a_loop_may_start_each_step_from_one_store(taped):
    def tries(r, v):
        return purerl.scan(lambda c, x: (c + 1, contents(push(r._replace(cursor=c), x))), r[1], v)

    assert_trees_close(taped(tries)(ring(), VALUES), tries(ring(), VALUES))


def test_only_a_store_that_is_one_argument_alone_is_written_in_place(either):
    shared, value = ring(), VALUES[0]
    for _ in range(2):
        either(lambda v: push(shared, v[0]))(VALUES)
        assert contents(either(lambda v: pushes(shared, v)[0])(VALUES)).tolist() == [1, 2, 0, 0]
    assert not contents(shared).any()
    population = purerl.stack([shared, shared])
    assert contents(either(push)(purerl.unstack(population)[0], value))[0] == 1
    assert not contents(population).any()
    a, b = either(lambda a, b, v: (push(a, v), push(b, -v)))(shared, shared, value)
    assert (contents(a)[0], contents(b)[0]) == (1, -1)


def test_a_store_that_jit_has_overwritten_is_refused_by_later_calls(either):
    old, step = purerl.stack([ring(), ring()]), either(purerl.vmap(push))
    member, kept = purerl.unstack(old)[1], copy.deepcopy(old)
    closure = either(lambda v: contents(old) + v[0])
    assert not either(contents)(old).any() and closure(VALUES).all()
    new = step(old, VALUES)
    for use in (
        lambda: step(old, VALUES),
        lambda: either(lambda r: r)(member),
        lambda: push(member, VALUES[0]),
        lambda: closure(VALUES),
    ):
        with pytest.raises(purerl.PurerlError, match="donated"):
            use()
    assert_trees_close(step(kept, VALUES), new)


def test_gradients_reach_what_a_jitted_function_closes_over(either):
    x, weight = torch.tensor(3.0), torch.tensor(2.0, requires_grad=True)
    assert torch.func.grad(lambda w: either(lambda x: w * x)(x))(weight.detach()) == 3
    assert torch.vmap(lambda w: either(lambda x: w * x)(x))(VALUES).tolist() == [3, 6]
    power = either(lambda x: weight * through_a_scan(weight) * x)
    with torch.no_grad():
        assert power(x) == 48
    (power(x) + power(x + 1) + power(x + 2)).backward()
    assert weight.grad == 32 * 12


def test_a_closure_over_weights_still_compiles_where_no_gradient_is_wanted(jit):
    layer, calls = torch.nn.Linear(2, 2), []
    forward = jit(lambda x: calls.append(None) or layer(x))
    with torch.no_grad():
        for x in (VALUES, -VALUES):
            assert_trees_close(forward(x), layer(x))
    choose = jit(lambda x: calls.append(None) or layer(x).detach())
    for x in (VALUES, -VALUES):
        assert_trees_close(choose(x), layer(x))
        assert not choose(x).requires_grad
    assert len(calls) == 2


def test_a_result_that_could_hide_a_tensor_is_refused(either):
    box = dataclasses.make_dataclass("Box", ["x"])
    with pytest.raises(purerl.PurerlError, match="not a Box"):
        either(lambda x: box(x + 1))(VALUES)


def test_a_deep_copy_is_traced(taped):
    doubled = taped(lambda x: copy.deepcopy({"x": x})["x"].add_(x))
    assert [doubled(x).tolist() for x in (VALUES, -VALUES)] == [[2, 4], [-2, -4]]


def test_the_order_of_a_dict_and_the_sign_of_zero_select_a_program(either):
    joined, (a, b) = either(lambda parts: torch.stack([*parts.values()])), VALUES
    assert [joined(x).tolist() for x in ({"a": a, "b": b}, {"b": b, "a": a})] == [[1, 2], [2, 1]]
    divided = either(lambda x, zero: x / zero)
    assert divided(a, 0.0) == -divided(a, -0.0) == torch.inf


def test_stack_takes_numbers_and_arrays():
    stacked = purerl.stack([(0.5, np.arange(2)), (1.5, np.arange(2))])
    assert_trees_close(stacked, (torch.tensor([0.5, 1.5]), torch.tensor([[0, 1], [0, 1]])))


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
        (lambda x: torch.tensor([x, x + 1]).sum(), "list of tensors"),
        (lambda x: torch.as_tensor(data=[[x.sum()]]).sum(), "list of tensors"),
        (lambda x: x.new_tensor((1.0, x)).sum(), "list of tensors"),
        (lambda x: torch.arange(4.0)[None][:, [x.long(), 0]].sum(), "list of tensors"),
        (lambda x: torch.Tensor([x]).sum(), "Python number|out of torch"),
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
    with pytest.raises(TypeError, match=r"Use torch\.tensor for 0\.0"):
        purerl.scan(lambda c, x: (c + x, ()), 0.0, VALUES)
    with pytest.raises(ValueError, match="one length"):
        purerl.scan(lambda c, _: (c, ()), (), (torch.ones(2), torch.ones(3)))


def test_scan_in_reverse_leaves_each_output_in_its_place(jit):
    def totals(values):
        return purerl.scan(lambda total, x: (total + x, total), values[0] * 0, values, reverse=True)

    for function in (totals, jit(totals)):
        last, after = function(torch.tensor([1.0, 2, 4]))
        assert (last, after.tolist()) == (7, [6, 4, 0])


def test_without_a_compiler_each_call_takes_its_own_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PURERL_CACHE", str(tmp_path))
    double = purerl.jit(lambda x: 2 * x)
    with pytest.warns(UserWarning, match="no C.. compiler"):
        assert double(torch.tensor(1.0)) == 2
    assert double(torch.tensor(3.0)) == 6


def test_an_argument_that_is_changed_in_place_comes_out_changed(either):
    def step(state):
        state["steps"] += 1
        state["seen"][0] = 5
        return state, state["seen"].view(torch.int32)

    step, first = either(step), {"steps": torch.tensor(0), "seen": torch.zeros(2)}
    state, bits = step(step(step(first)[0])[0])
    assert (state["steps"], state["seen"].tolist(), bits.dtype) == (3, [5, 0], torch.int32)
    assert (first["steps"], first["seen"].tolist()) == (0, [0, 0])
    assert either(lambda x: x.view(torch.int32))(torch.zeros(2)).dtype == torch.int32


def test_threads_that_share_a_jitted_function_get_their_own_results(taped):
    slow = taped(lambda x: purerl.scan(lambda x, _: (x + 1, ()), x, length=50)[0])
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda k: slow(torch.tensor(k)).item(), range(200))
    assert [*results] == [*range(50, 250)]


def test_a_donated_state_cannot_be_stacked(either):
    old = ring()
    either(lambda ring: ring.store.put(torch.tensor([0]), {"x": torch.ones(1)}))(old)
    with pytest.raises(purerl.PurerlError, match="donated"):
        purerl.stack([old, old])


def test_a_conjugate_is_not_taken_for_its_original(taped):
    with pytest.warns(UserWarning, match="conjugate"):
        assert purerl.jit(lambda z: z * z.conj())(torch.tensor([1 + 2j])) == 5


def test_a_count_below_zero_takes_no_step_and_a_reversed_array_is_taken(either):
    def counted(values, count):
        return purerl.scan(lambda total, x: (total + x, ()), values[0] * 0, values, count=count)[0]

    totals = [either(counted)(np.arange(4)[::-1], torch.tensor(n)) for n in (-1, 2)]
    assert totals == [0, 5]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [True, "torch"])
def test_float64_scalars_and_empty_matmuls_compile(mode):
    def sums(x, empty):
        return *purerl.scan(lambda total, y: (total + y, total), x.sum(), x), empty @ empty.T

    arguments = torch.ones(3, dtype=torch.float64), torch.ones(4, 0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_trees_close(purerl.jit(sums, mode)(*arguments), sums(*arguments))
