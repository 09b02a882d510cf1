# Ops of language and recommendation models. Try: opforge check --registry examples/kernels.yaml 'acme::*'
ops:
  acme::add_rms_norm:
    doc: Adds a residual, and also gives the sum's RMS norm.
    args: "x: Float[*B, D], residual: Float[*B, D], weight: Float[D], eps: float = 1e-6"
    rules: |
      out = new(x.shape, promote(x, residual, weight))
      summed = new(x.shape, out.dtype)
    indexed: |
      summed[..., d] = x[..., d] + residual[..., d]
      scale[...] = rsqrt(MEAN(summed[..., d] ** 2 for d in range(D)) + eps)
      out[..., d] = summed[..., d] * scale[...] * weight[d]
    reference: kernels.py:add_rms_norm

  acme::causal_attention:
    doc: Each query attends to the keys up to its own position. Groups of heads share keys and values.
    args: "q: Float[B, H, T, D], k: Float[B, G, S, D], v: Float[B, G, S, E]"
    rules: |
      assert G > 0 and H % G == 0 and S >= T and D > 0, "{q=} and {k=} do not agree"
      out = new([B, H, T, E], promote(q, k, v))
    indexed: |
      group, seen = h // (H // G), t + S - T + 1
      score[b, h, t, s] = SUM(q[b, h, t, d] * k[b, group, s, d] for d in range(D)) * rsqrt(D)
      top[b, h, t] = MAX(score[b, h, t, s] for s in range(seen))
      p[b, h, t, s] = exp(score[b, h, t, s] - top[b, h, t]) if s < seen else 0
      total[b, h, t] = SUM(p[b, h, t, s] for s in range(S))
      out[b, h, t, e] = SUM(p[b, h, t, s] * v[b, group, s, e] for s in range(S)) / total[b, h, t]
    reference: kernels.py:causal_attention

  acme::int4_linear:
    doc: A linear layer whose weights are packed two to a byte, with a scale for each group.
    args: "x: Float[M, K], packed: u8[N, P], scales: Float[N, G], group: Pos = 32"
    rules: |
      assert K == 2 * P and K == G * group, "{x=}, {packed=} and {scales=} do not agree"
      out = new([M, N], x.dtype)
    indexed: |
      weight[n, k] = (((packed[n, k // 2] >> 4 * (k % 2)) & 15) - 8) * scales[n, k // group]
      out[m, n] = SUM(x[m, k] * weight[n, k] for k in range(K))
    reference: kernels.py:int4_linear

  acme::quantize_per_token:
    doc: Symmetric int8, with a scale for each row.
    args: "x: Float[*B, D]"
    rules: |
      q = new(x.shape, i8)
      scale = new(B, f32)
    indexed: |
      scale[...] = max(MAX(abs(x[..., d]) for d in range(D)) / 127, 1e-12)
      q[..., d] = clamp(round(x[..., d] / scale[...]), -127, 127)
    reference: kernels.py:quantize_per_token

  acme::embedding_bag:
    doc: Sums the rows that each bag picks. Bag b has the indices from offsets[b] to offsets[b + 1].
    args: "weight: Float[E, D], indices: Index[L], offsets: Index[P]"
    rules: |
      assert P > 0 and ascending(offsets.data), "{offsets=} must ascend"
      out = new([P - 1, D], weight.dtype)
    indexed: out[b, d] = SUM(weight[indices[j], d] for j in range(offsets[b], offsets[b + 1]))
    reference: kernels.py:embedding_bag

  acme::jagged_to_padded:
    doc: Cuts or pads each run of rows to one width.
    args: "values: Any[L, D], offsets: Index[P], width: Nat, fill: Scalar = 0"
    rules: |
      assert P > 0 and fits(fill, values.dtype), "{offsets=} is empty, or {fill=} does not fit"
      out = new([P - 1, width, D], values.dtype)
    indexed: out[b, t, d] = values[offsets[b] + t, d] if offsets[b] + t < offsets[b + 1] else fill
    reference: kernels.py:jagged_to_padded

  acme::selective_scan:
    doc: Mamba's state-space recurrence, with N states for each of D channels.
    args: "u: Float[R, T, D], delta: Float[R, T, D], A: Float[D, N], B: Float[R, T, N], C: Float[R, T, N], skip: Float[D]"
    rules: out = new([R, T, D], u.dtype)
    scan:
      over: t
      start: h[r, d, n] = 0
      do: |
        h[r, d, n] = exp(delta[r, t, d] * A[d, n]) * h[r, d, n] + delta[r, t, d] * u[r, t, d] * B[r, t, n]
        out[r, t, d] = SUM(h[r, d, n] * C[r, t, n] for n in range(N)) + skip[d] * u[r, t, d]
    reference: kernels.py:selective_scan

  acme::update_cache_:
    doc: Writes new rows into a KV cache.
    args: "cache: Mut[Float[B, S, D]], rows: Float[B, T, D], positions: Index[T]"
    rules: return cache
    indexed: cache[b, positions[t], d] = rows[b, t, d]
    reference: kernels.py:update_cache_

  acme::cross_entropy:
    doc: Each row's negative log-likelihood of its target.
    args: "logits: Float[N, V], target: Index[N]"
    rules: out = new([N], logits.dtype)
    indexed: |
      top[n] = MAX(logits[n, v] for v in range(V))
      out[n] = log(SUM(exp(logits[n, v] - top[n]) for v in range(V))) + (top[n] - logits[n, target[n]])
    reference: kernels.py:cross_entropy

  acme::linear_recurrence:
    doc: h[t] = a[t] * h[t - 1] + b[t], along the last dim.
    args: "a: Float[*B, T], b: Float[*B, T]"
    rules: out = new(b.shape, b.dtype)
    scan:
      over: -1
      start: h = 0
      do: |
        h = a * h + b
        out = h
    reference: kernels.py:linear_recurrence
