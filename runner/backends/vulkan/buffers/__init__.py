"""Runs ops as compute shaders on storage buffers.

A family or `own` routine NAME needs two files. templates/glsl/NAME.comp.j2 (own/NAME.comp.j2 for a
routine) makes each op's shader, and launchers/NAME.py dispatches it:

    def launch(call):
        out, x = call.tensor("out"), call.kernels.dense(call.tensor("x"), "float32")
        call.kernels.dispatch(call.shader(), [Bound(out), Bound(x)], rows=[out.shape], groups=n)

The shader declares `OF_OUTPUT(1, out)` and `OF_INPUT(2, x)`, and reads `of_parameter(0)`.
"""
