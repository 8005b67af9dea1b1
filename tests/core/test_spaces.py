import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from purerl import PurerlError
from purerl.core.actions import environment_action
from purerl.core.spec import Spec
from purerl.runs.files import read_file, write_file
from tests.tasks import box

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, (2, 2)])),
    st.builds(
        lambda sizes, start: spaces.MultiDiscrete(sizes, start=np.full_like(sizes, start)),
        st.sampled_from([[2, 3], [[2, 3], [4, 1]]]),
        st.integers(-2, 2),
    ),
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -0.1]),
        st.sampled_from([0.3, np.inf]),
        shapes,
        st.sampled_from([np.float16, np.float32, np.float64]),
    ),
    st.builds(
        spaces.Box,
        st.just(1),
        st.integers(1, 9),
        shapes,
        st.sampled_from([np.uint8, np.uint16, np.int32, np.int64]),
    ),
    st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.just(bool)),
)
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(
            lambda d: spaces.Dict(list(d.items()))
        )
    ),
    max_leaves=5,
)
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(any_space)
def test_any_action_vector_lands_in_the_space_and_comes_back(space):
    spec, generator = Spec(space, space), np.random.default_rng(0)
    columns = [
        generator.normal(size=(9, spec.continuous)),
        generator.integers(spec.branches or 1, size=(9, len(spec.branches))),
    ]
    parts = [
        p.numpy() for p in environment_action(spec, torch.from_numpy(np.hstack(columns)).float())
    ]
    assert all(space.contains(action) for action in spec.split_actions(parts))
    again = environment_action(spec, torch.from_numpy(spec.encode_actions(parts)))
    for first, second in zip(parts, again, strict=True):
        np.testing.assert_allclose(first.astype(float), second.double(), atol=1e-3)
    assert Spec.from_data(spec.to_data()).fingerprint() == spec.fingerprint()


def test_a_saved_spec_keeps_shapes_types_offsets_and_order(tmp_path):
    space = spaces.Dict(
        [
            ("z", box(dtype=np.float64)),
            ("a", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary((2, 2))])),
        ]
    )
    write_file(tmp_path / "spec", Spec(space, spaces.MultiDiscrete([2, 3], np.int8)).to_data())
    spec = Spec.from_data(read_file(tmp_path / "spec"))
    assert (spec.observation_space, list(spec.observation_space)) == (space, ["z", "a"])
    assert spec.action_space.dtype == np.int8


def test_squashed_outputs_span_the_box():
    spec = Spec(box(1), spaces.Box(np.float32([0, -2]), np.float32([5, 6])))
    (actions,) = environment_action(spec, torch.tensor([[0.0, 0], [-1, -1], [1, 1]]))
    assert actions.tolist() == [[2.5, 2], [0, -2], [5, 6]]


@pytest.mark.parametrize(
    "other", [spaces.Text(3), spaces.Sequence(box(1)), spaces.Graph(box(1), None)]
)
def test_other_spaces_are_refused_by_name(other):
    with pytest.raises(
        PurerlError, match=f"{type(other).__name__} spaces are not supported at words"
    ):
        Spec(spaces.Dict(words=other), box(1))
