"""Hints for attention and its caches."""

_SCALE = "scale = pick(None, None, 0.25, 1.0, -0.5)"

_CACHE = """
        batch, count, groups, group, depth, before, after = tuned(
            [pick(0, 1, 1, 1, 2), pick(0, 1, 1, 1, 2, 7, 8, 11), pick(1, 2, 3), pick(1, 1, 3), pick(1, 5, 16, 24),
             pick(0, 1, size()), pick(0, 1, 9)],
            [1, 1, 2, 3, 64, between(300, 600), 40], [2, between(50, 70), 2, 2, 32, between(60, 90), 70])
        query = tensor([batch, count, groups * group, depth])
        room = before + count + after
        {key} = tensor([batch, room, groups, depth], query.dtype)
        {value} = tensor([batch, room, groups, depth], query.dtype)
        start_pos = {start}
        """
_OPTIONS = f"""
        attn_mask = pick(None, None, tensor([count, room], pick(f32, query.dtype)))
        is_causal = attn_mask is None and pick(True, True, False)
        drpout_p = 0.0
        {_SCALE}
"""
_UPDATE = """
        value = tensor([pick(0, 1, 1, 2), pick(0, 1, 1, 5), pick(1, 3), size()])
        before = pick(0, 1, 7)
        cache = tensor(replace(value.shape, 1, before + value.shape[1] + pick(0, 3)), value.dtype)
        start_pos = {start}
"""

HINTS = {
    "scaled_dot_product_attention": f"""
        lead, heads, group, queries, keys, depth, width = tuned(
            [pick([], [1], [2], [2], [2, 1]), pick(0, 1, 2, 2, 3), pick(1, 1, 2), size(), size(), pick(0, 1, 5, 16, 24), pick(1, 7, 16)],
            [[1], 2, 2, between(70, 100), between(130, 200), 32, 32], [[2], 3, 3, 1, between(300, 600), 64, 64],
            [[], 2, 1, between(130, 150), between(65, 90), 20, 37])
        enable_gqa = heads > 0 and (group > 1 or pick(False, False, True))
        is_flat = not enable_gqa and tuned(pick(False, False, False, True), False)
        query = tensor(([] if is_flat else lead + [heads * group]) + [queries, depth])
        shared = lead + [heads] if enable_gqa else tuned(pick(query.shape[:-2], shrunk(query.shape[:-2])), query.shape[:-2])
        key = tensor(shared + [keys, depth], query.dtype)
        value = tensor(shared + [keys, width], query.dtype)
        seen = shrunk(query.shape[:-2]) + [pick(1, queries, queries), keys]
        attn_mask = pick(None, None, tensor(seen, bool), tensor(seen, pick(f32, query.dtype)))
        is_causal = pick(False, True) if attn_mask is None else pick(False, False, False, True)
        dropout_p = 0.0
        {_SCALE}
    """,
    "llama::sdpa_with_kv_cache": _CACHE.format(key="key_cache", value="value_cache", start="before")
    + f"""
        key = tensor([batch, count, groups, depth], query.dtype)
        value = tensor(key.shape, query.dtype)
        seq_len = count{_OPTIONS}""",
}
for _form, _start in ("", "before"), (".tensor", "ints([], before, before + 1)"):
    _tensors = _CACHE.format(key="key", value="value", start=_start)
    HINTS[f"llama::update_cache{_form}"] = _UPDATE.format(start=_start)
    HINTS[f"llama::_attend_in_place{_form}"] = _tensors + _SCALE
    HINTS[f"llama::custom_sdpa{_form}"] = _tensors + _OPTIONS
