import dataclasses
from collections import OrderedDict, UserDict, namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from fxcost import FxcostError, get_batch_size, get_micro_batch, merge_batch

Pair = namedtuple("Pair", "left right")
leaves = st.sampled_from([None, "text", 3]) | st.integers(1, 3).map(lambda width: torch.randn(6, width))
trees = st.recursive(
    leaves,
    lambda part: (
        st.lists(part, max_size=3)
        | st.builds(Pair, part, part)
        | st.dictionaries(st.sampled_from("abc"), part).map(OrderedDict)
    ),
    max_leaves=8,
)


@given(trees, st.integers(1, 7))
def test_micro_batches_merge_to_the_batch(tree, size):
    batch = ("first", tree, {"x": torch.arange(6)})
    assert get_batch_size(batch) == 6
    parts = [get_micro_batch(batch, start, size) for start in range(0, 6, size)]
    assert parts[-1][2]["x"].tolist() == list(range(6))[(len(parts) - 1) * size :]
    (merged, shape), (expected, expected_shape) = pytree.tree_flatten(merge_batch(parts)), pytree.tree_flatten(batch)
    assert shape == expected_shape
    assert all(torch.equal(a, b) if torch.is_tensor(a) else a == b for a, b in zip(merged, expected, strict=True))


def test_batch_dims():
    batch = {"table": torch.randn(3, 3), "time_first": torch.randn(5, 4), "y": torch.arange(4), "t": torch.tensor(2)}
    dims = {"table": None, "time_first": -1}
    assert get_batch_size(batch, dims) == 4
    parts = [get_micro_batch(batch, start, 2, dims) for start in (0, 2)]
    assert parts[1]["table"] is batch["table"] and torch.equal(parts[1]["time_first"], batch["time_first"][:, 2:])
    torch.testing.assert_close(merge_batch(parts, dims), batch)


def test_other_containers_keep_their_type_and_are_not_changed():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        fields: UserDict

    batch = Batch(UserDict(x=torch.arange(4)))
    part = get_micro_batch(batch, 1, 2)
    assert type(part.fields) is UserDict and part.fields["x"].tolist() == [1, 2] and len(batch.fields["x"]) == 4


def test_what_differs_is_listed():
    merged = merge_batch([{"id": name, "mode": "m", "loss": torch.tensor(n)} for n, name in enumerate("ab")])
    assert merged == {"id": ["a", "b"], "mode": "m", "loss": [0, 1]}


def test_bad_input():
    x, loop = torch.zeros(4, 2), []
    loop.append(loop)
    for call, words in [
        (lambda: get_batch_size([1, "a"]), "no tensor"),
        (lambda: get_batch_size(loop), "nested"),
        (lambda: get_batch_size(x, 2), "no axis 2"),
        (lambda: get_batch_size((x, x), (0,)), "Match them"),
        (lambda: get_micro_batch((x, x[:3]), 0, 1), "batch_dims"),
        (lambda: get_micro_batch(x, 4, 1), "from 0 to 3"),
        (lambda: get_micro_batch(x, 0, 0), "at least 1"),
        (lambda: get_micro_batch(x[:0], 0, 1), "empty"),
        (lambda: merge_batch([]), "at least one"),
        (lambda: merge_batch([{"a": x}, {"b": x}]), "structure"),
        (lambda: merge_batch([x, x.T]), "Cannot join"),
    ]:
        with pytest.raises(FxcostError, match=words):
            call()
