# Ops of the kind that users write, each checked only against its NumPy reference.
ops:
  user::masked_softmax:
    args: "scores: Float[*_, T, S], mask: Float[T, S], scale: float = 0.125"
    rules: out = new(scores.shape, promote(scores, mask))
    reduce:
      over: -1
      do: |
        z = scores * scale + mask
        e = exp(z - MAX(z))
        out = e / SUM(e)
    reference: user_references.py:masked_softmax

  user::logsumexp:
    args: "x: Float, dim: Dim[x], keepdim: bool = False"
    rules: |
      assert x.rank > 0 and x.shape[dim] > 0, "{x=} has nothing along {dim=}"
      out = new(reduced(x.shape, [dim], keepdim), x.dtype)
    reduce:
      over: dim
      do: |
        peak = MAX(x)
        shift = 0 if isinf(peak) else peak
        out = log(SUM(exp(x - shift))) + shift
    reference: user_references.py:logsumexp

  user::add_layer_norm:
    args: "x: Float[*B, D], residual: Float[*B, D], gain: Float[D], bias: Float[D], eps: float = 1e-5"
    rules: out = new(x.shape, promote(x, residual, gain, bias))
    reduce:
      over: -1
      do: |
        h = x + residual
        centred = h - SUM(h) / COUNT
        scale = rsqrt(SUM(centred * centred) / COUNT + eps)
        out = centred * scale * gain + bias
    reference: user_references.py:add_layer_norm

  user::masked_mean:
    args: "x: Float[B, T, D], keep: Bool[B, T]"
    rules: |
      out = new([B, D], x.dtype)
      kept = expand(reshape(keep, [B, T, 1]), x.shape)
    reduce:
      over: 1
      do: |
        total = SUM(x if kept else 0)
        out = total / max(SUM(1.0 if kept else 0.0), 1)
    reference: user_references.py:masked_mean

  user::cosine_similarity:
    args: "a: Float[*B, D], b: Float[*B, D], eps: float = 1e-8"
    rules: out = new(B, promote(a, b))
    reduce:
      over: -1
      do: |
        lengths = sqrt(SUM(a * a)) * sqrt(SUM(b * b))
        out = SUM(a * b) / max(lengths, eps)
    reference: user_references.py:cosine_similarity

  user::geglu:
    args: "x: Float[*B, D]"
    rules: |
      assert D % 2 == 0, "the rows of {x=} must have an even length"
      out = new([*B, D // 2], x.dtype)
      gate, up = slice(x, x.rank - 1, 0, D // 2, 1), slice(x, x.rank - 1, D // 2, D // 2, 1)
    map: |
      inner = 0.7978845608028654 * (gate + 0.044715 * gate * gate * gate)
      out = 0.5 * gate * (1 + tanh(inner)) * up
    sample: x = tensor(shape()[:3] + [2 * size()])
    reference: user_references.py:geglu

  user::soft_cap:
    args: "x: Float, cap: float = 30.0"
    rules: |
      assert cap > 0, "{cap=} must be positive"
      out = new(x.shape, x.dtype)
    map: |
      scaled = x / cap
      out = cap * tanh(scaled)
    reference: user_references.py:soft_cap

  user::mish:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: |
      soft = max(x, 0) + log1p(exp(-abs(x)))
      out = x * tanh(soft)
    reference: user_references.py:mish

  user::huber:
    args: "x: Float[*S], target: Float[*S], delta: float = 1.0"
    rules: |
      assert delta > 0, "{delta=} must be positive"
      out = new(S, promote(x, target))
    map: |
      gap = abs(x - target)
      out = 0.5 * gap * gap if gap < delta else delta * (gap - 0.5 * delta)
    reference: user_references.py:huber

  user::dequantize:
    args: "q: i8[N, K], scale: Float[N], zero_point: int = 0"
    rules: |
      assert -128 <= zero_point and zero_point <= 127, "{zero_point=} must fit int8"
      out = new([N, K], scale.dtype)
      row_scale = reshape(scale, [N, 1])
    map: out = (q - zero_point) * row_scale
    reference: user_references.py:dequantize

  user::linear_silu:
    args: "x: Float[M, K], weight: Float[N, K], bias: Float[N]"
    rules: |
      assert x.dtype == weight.dtype, "x is {x.dtype}, but weight is {weight.dtype}"
      out = new([M, N], promote(x, bias))
      columns = permute(weight, [1, 0])
    matmul: |
      h = DOT(x, columns) + bias
      out = h / (1 + exp(-h))
    reference: user_references.py:linear_silu

  user::moving_average:
    args: "x: Float[B, C, T], width: Pos, stride: Pos = 1"
    rules: |
      assert width <= T, "{width=} is longer than the rows of {x=}"
      out = new([B, C, (T - width) // stride + 1], x.dtype)
    window:
      axes: 1
      start: o * stride
      count: width
      divisor: width
      do: out = SUM(x)
    reference: user_references.py:moving_average
