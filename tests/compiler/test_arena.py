import torch
from hypothesis import given
from hypothesis import strategies as st

from purerl.compiler.native.arena import Arena

DTYPES = [torch.bool, torch.bfloat16, torch.float32, torch.int64]
BUFFERS = st.tuples(st.integers(0, 40), st.sampled_from(DTYPES), st.sets(st.integers(0, 7)))


@given(st.lists(BUFFERS, max_size=12))
def test_a_buffer_keeps_its_values_from_its_first_call_to_its_last(plans):
    buffers = [torch.empty(3, columns, dtype=dtype) for columns, dtype, _ in plans]
    calls = [[k for k, plan in enumerate(plans) if call in plan[2]] for call in range(8)]
    arena = Arena(buffers, [[buffers[k][1:].T for k in call] for call in calls])
    written = {}
    for call in calls:
        for k in set(call) - set(written):
            written[k] = torch.randint(-k - 1, k + 2, buffers[k].shape).to(buffers[k].dtype)
            arena.moved(buffers[k]).copy_(written[k])
        for k in call:
            assert torch.equal(arena.moved(buffers[k][1:].T), written[k][1:].T)


def test_a_chain_needs_room_for_two_and_leaves_other_arguments_alone():
    weights, chain = torch.ones(64), [torch.empty(64) for _ in range(6)]
    arena = Arena(chain, [(chain[k], weights, 0.5, chain[k + 1]) for k in range(5)])
    assert arena.memory.nbytes == 2 * chain[0].nbytes
    assert arena.moved(weights) is weights
    assert arena.moved(0.5) == 0.5
