"""Run by test_sparse.py, beside an installed export of three of FBGEMM's ops."""

import fbgemm_gpu  # noqa: F401
import torch
import trial_ops  # noqa: F401

ours, theirs = torch.ops.trial, torch.ops.fbgemm
for name in ("permute_1D_sparse_data", "dense_to_jagged"):
    schemas = (str(getattr(each, name).default._schema) for each in (ours, theirs))
    assert len({schema.partition("::")[2] for schema in schemas}) == 1, name


def permuted(ops, values, weights):
    permute, lengths = torch.tensor([2, 0], dtype=torch.int32), torch.tensor([1, 2, 3])
    return ops.permute_1D_sparse_data(permute, lengths, values, weights, 4)


def remapped(values, counts):
    one, table = torch.tensor([1]), torch.tensor([2, 0, 1])
    features = torch.zeros(1, dtype=torch.int32), 3 * one, 0 * one
    edges = torch.tensor([0, 3])
    return ours.remap_indices_update_utils(0, *features, values, table, counts, edges)


for weights in (None, torch.rand(6)):
    expected = permuted(theirs, torch.arange(6), weights)
    for function in (permuted, torch.compile(permuted, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(function(ours, torch.arange(6), weights), expected)

dense, offsets = torch.rand(2, 3, 4), [torch.tensor([0, 1, 4])]
expected = theirs.dense_to_jagged(dense, offsets)
torch.testing.assert_close(ours.dense_to_jagged(dense, offsets), expected)

for function in (remapped, torch.compile(remapped, backend="aot_eager", fullgraph=True)):
    values, counts = torch.tensor([0, 2, 2]), torch.zeros(3)
    assert function(values, counts) is values
    assert (values.tolist(), counts.tolist()) == ([2, 1, 1], [1, 0, 2])
