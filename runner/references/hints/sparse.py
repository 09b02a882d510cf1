"""Hints for the sparse ops whose solved calls would be nearly empty, or all of one mode."""

_PERMUTE = """
    longest, is_even = pick(1, 3, 20, 70), pick(False, False, True)
    lengths = ints({shape}, longest if is_even else 0, longest + 1)
    permute = ints([pick(lengths.shape[0], between(0, 9))], 0, lengths.shape[0], pick(i32, i32, i64))
    values = tensor([lengths.numel * longest])
    weights = pick(None, tensor(values.shape))
    permuted_lengths_sum = permute.numel * prod(lengths.shape[1:]) * longest if is_even else None
"""

HINTS = {
    "fbgemm::lengths_range": """
        longest, is_even = pick(0, 1, 3, 20), pick(False, False, True)
        t_in = ints([size()], longest if is_even else 0, longest + 1)
        shape = [t_in.numel, longest] if is_even else None
    """,
    "fbgemm::_copy_segments_": """
        longest = pick(1, 3, 20, 70)
        sizes = ints([size()], pick(0, 0, -1), longest + 1)
        target = tensor([longest + size()])
        source = tensor([longest + size()], target.dtype)
        ends = ints(sizes.shape, longest, target.numel + 1)
        source_ends = ints(sizes.shape, longest, source.numel + 1)
    """,
    "fbgemm::permute_1D_sparse_data": _PERMUTE.format(shape="[size()]"),
    "fbgemm::permute_2D_sparse_data": _PERMUTE.format(shape="[size(), size()]"),
    "fbgemm::jagged_to_padded_dense": """
        values = tensor(shape()[:pick(1, 2, 2, 3)] or [size()])
        offsets = [rising(between(1, 9), pick(0, 0, values.shape[0] // 3), values.shape[0] + 1)]
        max_lengths = [pick(between(0, 5), values.shape[0] // 4 + 1, values.shape[0] + 2)]
    """,
    "fbgemm::dense_to_jagged": """
        dense = tensor([size(), size(), size()])
        rows = dense.shape[0] * dense.shape[1] // pick(1, 2) + pick(0, 3)
        x_offsets = [rising(dense.shape[0] + 1, pick(0, 0, rows // 3), rows + 1)]
        total_L = pick(None, rows, rows + 2)
    """,
    "fbgemm::FloatToFusedNBitRowwiseQuantizedSBHalf": """
        bit_rate = pick(2, 4, 8)
        input = tensor([size(), (size() * bit_rate // 16 + 1) * 16 // bit_rate])
    """,
    "fbgemm::FusedNBitRowwiseQuantizedSBHalfToFloat": """
        bit_rate = pick(2, 4, 8)
        input = tensor([size(), size() + 4])
    """,
    "_embedding_bag _embedding_bag_forward_only": """
        weight = tensor([size() + 1, size()])
        indices = ints([pick(size(), between(0, 40), between(250, 300))], 0, weight.shape[0])
        offsets = rising(between(0, 9), 0, indices.numel + 1)
        mode = pick(0, 0, 1, 2)
        per_sample_weights = pick(None, tensor(indices.shape, weight.dtype)) if mode == 0 else None
        padding_idx = pick(-1, -1, 0, weight.shape[0] - 1)
    """,
    "fbgemm::int_nbit_split_embedding_codegen_lookup_function": "python",
}
