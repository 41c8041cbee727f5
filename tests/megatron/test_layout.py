import numpy as np
import pytest
import torch
import torch.distributed as dist

from logitless.megatron import TokenLayout
from tests.support.ranks import rank_device, run_ranks

LENGTHS = [3, 0, 5, 1]
BATCH = [[10, 11, 12, 99, 99], [99] * 5, [20, 21, 22, 23, 24], [30, 99, 99, 99, 99]]
STREAM = [10, 11, 12, 20, 21, 22, 23, 24, 30]
PADDED_STREAM = [10, 11, 12, 99, 20, 21, 22, 23, 24, 99, 30, 99]


@pytest.mark.parametrize(
    ("ids", "arguments"),
    [
        (BATCH, {"lengths": LENGTHS, "multiple_of": 2}),
        (BATCH, {"lengths": LENGTHS, "multiple_of": np.int64(2)}),
        (STREAM, {"cu_seqlens": torch.tensor([0, 3, 3, 8, 9], dtype=torch.int32), "multiple_of": 2}),
        ([STREAM], {"lengths": LENGTHS, "cu_seqlens_padded": [0, 4, 4, 10, 12]}),
        ([PADDED_STREAM], {"cu_seqlens": [0, 3, 3, 8, 9], "cu_seqlens_padded": [0, 4, 4, 10, 12]}),
    ],
)
def test_packed_from_every_form_of_ids(ids, arguments, device):
    ids = torch.tensor(ids, device=device)
    layout = TokenLayout.packed(ids, **arguments)
    assert layout.input_ids.tolist() == [[10, 11, 12, 0, 20, 21, 22, 23, 24, 0, 30, 0]]
    assert layout.labels.tolist() == [[11, 12, 0, 0, 21, 22, 23, 24, 0, 0, 0, 0]]
    assert layout.mask.equal(layout.labels > 0)
    assert layout.position_ids.tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 0, 1]]
    assert layout.per_sample(torch.arange(4, device=device)).tolist() == [[0] * 4 + [2] * 6 + [3] * 2]
    assert layout.restore(layout.input_ids).equal(ids * (ids != 99))
    assert layout.restore(layout.labels, shift=True).equal(ids * (ids != 99) * (ids % 10 != 0))


@pytest.mark.parametrize("ids", [BATCH, STREAM])
def test_padded(ids):
    layout = TokenLayout.padded(torch.tensor(ids), lengths=LENGTHS, multiple_of=3)
    assert layout.labels.tolist() == [[11, 12, 0, 0, 0, 0], [0] * 6, [21, 22, 23, 24, 0, 0], [0] * 6]
    assert layout.mask.equal(layout.labels > 0)


def test_full_rows_need_no_lengths():
    assert TokenLayout.padded(torch.tensor([[1, 2], [3, 4]])).labels.tolist() == [[2, 0], [4, 0]]
    assert TokenLayout.packed(torch.tensor([[1, 2], [3, 4]])).labels.tolist() == [[2, 0, 4, 0]]
    assert TokenLayout.packed(torch.tensor([1, 2, 3])).labels.tolist() == [[2, 3, 0]]


def test_last_dimensions_and_nan_padding():
    ids = torch.tensor(BATCH)
    values = torch.stack([ids, -ids], -1).float().masked_fill(ids[..., None] == 99, torch.nan)
    layout = TokenLayout.packed(ids, lengths=LENGTHS, multiple_of=2)
    rows = layout.shard(values, shift=True, fill=-1)
    assert rows[0, :3].tolist() == [[11, -11], [12, -12], [-1, -1]]
    rows[~layout.mask] = torch.nan
    assert layout.restore(rows, shift=True)[0, :4].tolist() == [[0, 0], [11, -11], [12, -12], [0, 0]]


def zigzag(build):
    ids = torch.arange(10, 18, device=rank_device())
    layout = getattr(TokenLayout, build)(ids, [0, 4, 8], cp_group=dist.group.WORLD)
    rows = layout.labels.float().requires_grad_()
    whole = layout.restore(rows)
    (whole * ids).sum().backward()
    return [x.flatten().tolist() for x in (layout.input_ids, layout.labels, layout.mask, whole, rows.grad)]


@pytest.mark.parametrize("build", ["packed", "padded"])
def test_labels_are_shifted_before_the_zigzag_split(build):
    whole = [11, 12, 13, 0, 15, 16, 17, 0]
    assert run_ranks(2, zigzag, build) == [
        [[10, 13, 14, 17], [11, 0, 15, 0], [True, False, True, False], whole, [10, 13, 14, 17]],
        [[11, 12, 15, 16], [12, 13, 16, 17], [True] * 4, whole, [11, 12, 15, 16]],
    ]


def ragged():
    ids = torch.tensor(BATCH, device=rank_device())
    layout = TokenLayout.packed(ids, lengths=LENGTHS, cp_group=dist.group.WORLD)
    assert layout.restore(layout.input_ids).equal(ids * (ids != 99))
    with pytest.raises(ValueError, match=r"pad them to \[4, 0, 8, 4\]"):
        TokenLayout.packed(ids, [0, 3, 3, 8, 9], [0, 4, 4, 10, 12], cp_group=dist.group.WORLD)
    return layout.labels[0].tolist()


def test_ragged_sequences_are_padded_to_what_the_split_needs():
    assert run_ranks(2, ragged) == [[11, 0, 21, 22, 0, 0, 0, 0], [12, 0, 23, 24, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cu_seqlens": LENGTHS}, "cu_seqlens is"),
        ({"cu_seqlens": [0, 9], "lengths": [9]}, "pass one"),
        ({"lengths": [3, -1]}, "lengths is"),
        ({"lengths": [3.0, 1.0]}, "lengths is"),
        ({"lengths": [3, 0, 6, 1]}, "does not hold sequences"),
        ({"lengths": [3, 5]}, "does not hold sequences"),
        ({"lengths": LENGTHS, "cu_seqlens_padded": [0, 4, 4, 8, 12]}, "at least its own"),
        ({"lengths": LENGTHS, "multiple_of": 0}, "multiple_of is 0"),
    ],
)
def test_bad_lengths(arguments, message):
    with pytest.raises(ValueError, match=message):
        TokenLayout.packed(torch.tensor(BATCH), **arguments)


def test_values_in_the_wrong_layout():
    ids = torch.tensor(BATCH)
    layout = TokenLayout.packed(ids, lengths=LENGTHS)
    for method, values in [(layout.shard, ids.T), (layout.per_sample, ids[0]), (layout.restore, ids)]:
        with pytest.raises(ValueError, match="values has shape"):
            method(values)


def test_another_default_device_changes_nothing():
    ids, lengths = torch.arange(8).view(2, 4), torch.tensor([3, 4])
    with torch.device("meta"):
        layout = TokenLayout.packed(ids, lengths=lengths)
    assert layout.input_ids.tolist() == [[0, 1, 2, 4, 5, 6, 7]]
