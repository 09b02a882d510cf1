# Each form that `compose` has. The references are in composed_references.py.
ops:
  acme::twice:
    args: "x: Real"
    rules: out = new(x.shape, x.dtype)
    map: out = 2 * x
    reference: composed_references.py:twice

  acme::gated:  # users' ops, a number for a tensor, an optional tensor, and a choice
    args: "x: Float[*_, D], bias: Float[D] | None = None, squash: bool = True, by: Scalar = 3"
    rules: out = new(x.shape, x.dtype)
    compose: |
      shifted = x if bias is None else add(x, bias)
      gate = sigmoid(shifted) if squash else mul.Tensor(shifted, by)
      out = mul(twice(x), gate)
    reference: composed_references.py:gated

  acme::nested:
    args: "x: Float[*_, D]"
    rules: out = new(x.shape, x.dtype)
    compose: out = sub(gated(x), mean.dim(x, [-1], keepdim=True))
    reference: composed_references.py:nested

  acme::masked_halves:  # views and made-up tensors, from the rules and in the steps
    args: "x: Float[M, N]"
    rules: |
      out = new([N, M], x.dtype)
      turned = permute(x, [1, 0])
      lower = at_most([N, M], [-1, 1], 0)
    compose: |
      backwards = flip(turned, [0])
      out = where(lower, backwards, expand(slice(neg(turned), 1, 0, min(M, 1), 1), [N, M]))
    reference: composed_references.py:masked_halves

  acme::extreme:  # several results
    args: "x: Float[M, N], largest: bool = True"
    rules: |
      assert N > 0, "{x=} needs a column"
      values = new([M], x.dtype)
      places = new([M], i32)
    compose: values, places = max.dim(x, 1) if largest else min.dim(x, 1)
    reference: composed_references.py:extreme

  acme::scaled_parts:  # lists, in and out
    args: "xs: list[Float[_]], by: float"
    rules: |
      assert len(xs) > 0, "xs must not be empty"
      out = [new(x.shape, promote(*xs)) for x in xs]
    compose: |
      joined = cat([mul.Scalar(_to_copy(x, dtype=out[0].dtype), by) for x in xs])
      out = split_with_sizes_copy(joined, [x.numel for x in xs])
    reference: composed_references.py:scaled_parts

  acme::swap_:
    args: "a: Mut[Float[N]], b: Mut[Float[N]]"
    rules: return a
    compose: a, b = b, a
    reference: composed_references.py:swap_

  acme::put_both_:  # the second step may refuse, after the first has written
    args: "keys: Mut[f32[N]], values: Mut[f32[M]], at: Index[K], x: f32[K]"
    rules: return keys
    compose: |
      index_put_(keys, [at], x, accumulate=True)
      index_put_(values, [neg(at)], x, accumulate=True)

  acme::bag:  # one rule on data is its own, and one is a step's
    args: "table: Float[E, D], ids: Index[B, L]"
    rules: |
      out = new([B, D], table.dtype)
      assert all(i != 13 for i in ids.data), "ids holds 13"
    compose: out = sum(embedding(table, ids), [1])
    reference: composed_references.py:bag

  acme::shift:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    own: shift(out, x)
    template: composed_shift.c.j2
    compose: out = add(x, 1)
    reference: composed_references.py:shift

  acme::descend_:  # a list that is written, and an optional tensor that is
    args: "params: Mut[list[Float]], grads: list[Float], steps: Mut[i64] | None, rate: float"
    rules: |
      assert len(grads) == len(params), "there must be a gradient for each parameter"
      assert all(g.shape == p.shape for g, p in zip(grads, params)), "{g} does not match {p}"
      return params
    compose: |
      params = [sub(p, g, alpha=rate) for p, g in zip(params, grads)]
      if steps is not None:
          copy_(steps, add(steps, 1))
    reference: composed_references.py:descend_

  acme::head:  # the result's shape depends on data
    args: "x: Float[N], count: i64[1]"
    rules: |
      assert all(0 <= n <= N for n in count.data), "count holds {n}, but {x=} is too short"
      n = count.data[0]
      out = new([n], x.dtype)
    compose: out = neg(slice(x, 0, 0, n, 1))
    reference: composed_references.py:head
