# Ops of a transformer block. Try: opforge check --registry examples/ops.yaml 'acme::*'
ops:
  acme::rms_norm:
    doc: Divides each row by its root mean square, and scales it.
    args: "x: Float[*_, D], weight: Float[D], eps: float = 1e-6"
    rules: out = new(x.shape, promote(x, weight))
    reduce:
      over: -1
      do: |
        scale = rsqrt(SUM(x * x) / COUNT + eps)
        out = x * scale * weight
    reference: references.py:rms_norm

  acme::swiglu:
    doc: The SiLU of `gate`, times `up`.
    args: "gate: Float, up: Float"
    rules: |
      assert gate.shape == up.shape, "{gate=} and {up=} must have the same shape"
      out = new(gate.shape, promote(gate, up))
    map: out = gate / (1 + exp(-gate)) * up
    reference: references.py:swiglu

  acme::rotary:  # turns each pair (x[i], x[H + i]) of a row by its token's angle
    args: "x: Float[*B, T, D], cos: Float[T, H], sin: Float[T, H]"
    rules: |
      assert D == 2 * H, "the rows of {x=} must be twice as long as those of {cos=}"
      out = new(x.shape, promote(x, cos, sin))
      halves, turned = reshape(x, [*B, T, 2, H]), reshape(out, [*B, T, 2, H])
      c, s = reshape(cos, [T, 1, H]), reshape(sin, [T, 1, H])
      other, is_second = flip(halves, [-2]), positions([2, 1])
    map: turned = halves * c + other * (s if is_second else -s)
    reference: references.py:rotary

  acme::capped_attention:
    doc: Attention whose scores are squashed into (-cap, cap), as in Gemma 2.
    args: "q: Float[H, T, D], k: Float[H, S, D], v: Float[H, S, E], cap: float = 50.0"
    rules: out = new([H, T, E], q.dtype)
    compose: |
      scores = bmm(q, permute_copy(k, [0, 2, 1]))
      capped = mul.Scalar(tanh(div.Scalar(scores, cap)), cap)
      out = bmm(_softmax(capped, -1, False), v)
    reference: references.py:capped_attention
